"""vLLM's CPU platform, configured as a GPU would be and without compiled operators."""

from typing import TYPE_CHECKING, Any

from vllm.platforms.cpu import CpuPlatform

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class TorchCpuPlatform(CpuPlatform):
    # Ray only counts its GPUs, so a node may offer some that it does not have.
    ray_device_key = "GPU"

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's compiled operators need a CUDA driver."""

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        from vllm.model_executor.models import registry

        from strata_vllm.cpu_engine import rendezvous

        rendezvous.install()
        # vLLM inspects a new architecture in a second interpreter only to keep CUDA out of this
        # one. That costs ten seconds of imports.
        registry._run_in_subprocess = lambda inspect: inspect()

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        from strata_vllm.cpu_engine import interpreter

        interpreter.install()

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        if attn_selector_config.use_sparse:
            raise NotImplementedError("Strata's CPU engine has no sparse attention")
        if attn_selector_config.use_mla:
            return "strata_vllm.cpu_engine.mla.MlaBackend"
        return "strata_vllm.cpu_engine.attention.SdpaBackend"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: VllmConfig) -> None:
        """Skips the CPU platform's own choice, for the block size that a GPU would get."""
        super(CpuPlatform, cls).update_block_size_for_backend(vllm_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        """Leaves scheduling, prefix caching and the executor as they are on a GPU."""
        # vllm.config loads the platform while it is itself being imported.
        from vllm.config import CompilationMode

        model = vllm_config.model_config
        if (
            model is not None
            and model.is_moe
            and vllm_config.parallel_config.data_parallel_size > 1
        ):
            raise NotImplementedError("Strata's CPU engine cannot spread experts over engines")
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "strata_vllm.cpu_engine.worker.TorchCpuWorker"
        vllm_config.parallel_config.disable_custom_all_reduce = True
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_capture_sizes = []
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
