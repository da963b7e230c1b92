"""Which of vLLM's config fields and environment variables can change KV.

Fields are listed under their config's class, and variables under `envs`. Whatever is not listed
counts, and `tests/test_identity.py` fails until it is listed. A harmless field that holds a whole
config stands for all that config's fields. The lists cover every supported release of vLLM.
"""

# By the reason why they cannot change KV.
HARMLESS: dict[str, dict[str, str]] = {
    "They say where the model comes from. The tensors, config and code that arrive count.": {
        "VllmConfig": "load_config model_share_config weight_transfer_config quant_config",
        "ModelConfig": """model model_weights revision hf_config_path config_format hf_token
            hf_overrides trust_remote_code allow_deprecated_quantization
            word_embeddings_untied_by_checkpoint""",
        "MultiModalConfig": "mm_encoder_fp8_scale_path",
        "ParallelConfig": "max_parallel_loading_workers enable_ep_weight_filter",
        "SpeculativeConfig": "model subfolder revision code_revision draft_load_config",
        "envs": """VLLM_USE_MODELSCOPE VLLM_MODEL_REDIRECT_PATH VLLM_TEST_FORCE_LOAD_FORMAT
            VLLM_FASTSAFETENSORS_QUEUE_SIZE VLLM_RELOAD_MODE VLLM_LORA_RESOLVER_CACHE_DIR
            VLLM_LORA_RESOLVER_HF_REPO_LIST VLLM_ALLOW_RUNTIME_LORA_UPDATING""",
    },
    "They count in the form that vLLM resolves them to, such as the cache's groups and layout.": {
        "VllmConfig": "device_config optimization_level performance_mode",
        "ModelConfig": "runner convert hf_text_config is_submodel_config enforce_eager",
        "CacheConfig": """block_size user_specified_block_size kv_cache_layout prefix_match_unit
            is_attention_free sliding_window mamba_page_size_padded skip_page_size_padded
            mamba_block_size effective_attention_block_size hash_block_size
            cache_hit_alignment_tokens _block_size_resolved""",
        "AttentionConfig": "backend backend_per_kind",
        "ParallelConfig": """pipeline_parallel_size world_size is_moe_model
            dcp_kv_cache_interleave_size _allow_auto_resolve_cp_interleave_size
            _all2all_backend_auto_one_sided""",
        "SpeculativeConfig": """target_model_config target_parallel_config draft_parallel_config
            tensor_parallel_size""",
        "envs": """VLLM_KV_CACHE_LAYOUT VLLM_PP_LAYER_PARTITION VLLM_TARGET_DEVICE
            VLLM_ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE""",
    },
    "They count in an adapter's own digest, and do not touch the model's KV.": {
        "LoRAConfig": "lora_dtype target_modules enable_tower_connector_lora default_mm_loras",
    },
    "They make or limit a request's input, which its block hashes cover.": {
        "ModelConfig": """tokenizer tokenizer_mode tokenizer_revision skip_tokenizer_init
            enable_prompt_embeds allowed_local_media_path allowed_media_domains
            io_processor_plugin renderer_num_workers spec_target_max_model_len""",
        "MultiModalConfig": """language_model_only limit_per_prompt enable_mm_embeds
            allow_missing_mm_embeddings interleave_mm_strings mm_hasher_algorithm""",
        "envs": """VLLM_USE_FASTOKENS VLLM_CHAT_TEMPLATE_RENDER_TIMEOUT VLLM_CHAT_TEMPLATE_FUEL
            VLLM_IMAGE_FETCH_TIMEOUT VLLM_VIDEO_FETCH_TIMEOUT VLLM_AUDIO_FETCH_TIMEOUT
            VLLM_MEDIA_CACHE VLLM_MEDIA_CACHE_MAX_SIZE_MB VLLM_MEDIA_CACHE_TTL_HOURS
            VLLM_MEDIA_FETCH_MAX_RETRIES VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB
            VLLM_MEDIA_URL_ALLOW_REDIRECTS VLLM_MEDIA_LOADING_THREAD_COUNT
            VLLM_MAX_AUDIO_CLIP_FILESIZE_MB VLLM_MAX_AUDIO_DECODE_DURATION_S
            VLLM_MAX_AUDIO_DECODE_BYTES VLLM_MAX_EMBED_DECODE_BYTES
            VLLM_MAX_AUDIO_PREPROCESS_WORKERS VLLM_MAX_IMAGE_PIXELS
            VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES VLLM_MAX_MEDIA_PREPROCESSING_BYTES
            VLLM_MAX_MEDIA_REQUEST_DOWNLOAD_SIZE_MB VLLM_ALLOW_LONG_MAX_MODEL_LEN
            VLLM_HTTP_MAX_REQUEST_BODY_SIZE VLLM_MAX_N_SEQUENCES VLLM_MAX_COMPLETION_PROMPTS
            VLLM_MAX_STOP_STRINGS VLLM_MAX_STOP_TOKEN_IDS VLLM_MAX_TOKENIZE_TOKENS
            VLLM_MAX_NUM_BAD_WORDS VLLM_MAX_BAD_WORDS_TOTAL_TOKENS VLLM_SYSTEM_START_DATE
            VLLM_GPT_OSS_SYSTEM_TOOL_MCP_LABELS VLLM_GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS""",
    },
    "They act after the last layer: on sampling, drafting, pooling or the reply.": {
        "VllmConfig": """structured_outputs_config reasoning_config watermark_config
            aux_output_config""",
        "ModelConfig": """seed return_sampling_mask max_logprobs logprobs_mode use_fp64_gumbel
            enable_trace_replay generation_config override_generation_config masked_token_ids
            logits_processors pooler_config served_model_name""",
        "ParallelConfig": "enable_batch_sharded_sampling",
        "LoRAConfig": "max_lora_cls_labels",
        "SpeculativeConfig": """num_speculative_tokens num_speculative_tokens_per_batch_size
            draft_lm_head_quantization use_local_argmax_reduction prompt_lookup_max
            prompt_lookup_min suffix_decoding_max_tree_depth suffix_decoding_max_cached_requests
            suffix_decoding_corpus_tokens suffix_decoding_max_spec_factor
            suffix_decoding_min_token_prob rejection_sample_method synthetic_acceptance_rates
            synthetic_acceptance_length enable_adaptive_verification draft_sample_method
            prefill_skip_draft_verification draft_temperature_scale dspark_draft_topk xpress_topc
            fly_window_size fly_entropy_threshold fly_entropy_top_k""",
        "envs": """VLLM_USE_FLASHINFER_SAMPLER VLLM_XPU_USE_SAMPLER_KERNEL VLLM_XGRAMMAR_CACHE_MB
            VLLM_V1_USE_OUTLINES_CACHE VLLM_REGEX_COMPILATION_TIMEOUT_S
            VLLM_TOOL_PARSE_REGEX_TIMEOUT_SECONDS VLLM_ENFORCE_STRICT_TOOL_CALLING
            VLLM_BEAM_ALWAYS_CONSTRAIN_OUTPUT VLLM_TOOL_JSON_ERROR_AUTOMATIC_RETRY
            VLLM_USE_EXPERIMENTAL_PARSER_CONTEXT VLLM_ENABLE_RESPONSES_API_STORE
            VLLM_ENABLE_COHERE_API VLLM_SKIP_MODEL_NAME_VALIDATION
            VLLM_DISABLE_REQUEST_ID_RANDOMIZATION VLLM_V1_OUTPUT_PROC_CHUNK_SIZE
            VLLM_ADAPTIVE_VERIFICATION_PROFILE_CONTEXT_LEN""",
    },
    "They decide when tokens are computed and in which batch, which varies in one server too.": {
        "VllmConfig": "scheduler_config",
        "ParallelConfig": """enable_dbo ubatch_size dbo_decode_token_threshold
            dbo_prefill_token_threshold dbo_schedule dp_sync_interval""",
        "AttentionConfig": "sparse_mla_prefill_workspace_factor",
        "envs": """VLLM_XPU_PP_MICROBATCH VLLM_RANDOMIZE_DP_DUMMY_INPUTS VLLM_DBO_COMM_SMS
            VLLM_DISABLE_SHARED_EXPERTS_STREAM VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD
            VLLM_MULTI_STREAM_GEMM_TOKEN_THRESHOLD VLLM_LORA_DISABLE_PDL
            VLLM_COHERE2_ATTN_MOE_DUAL_STREAM_TOKEN_THRESHOLD VLLM_LORA_ENABLE_DUAL_STREAM
            VLLM_FLASHINFER_CUTEDSL_MOE_LOCALIZE_MEMSET_OVERLAP VLLM_DEEPEP_V2_PREFER_OVERLAP""",
    },
    "They decide how much is kept in memory, and where.": {
        "VllmConfig": "offload_config ec_manager_config",
        "ModelConfig": """enable_sleep_mode sleep_preserve_parameter_names sleep_mode_backend
            sleep_mode_offload_cudagraph enable_nccl_comm_suspend checkpoint_prepare_on_startup
            enable_cumem_allocator""",
        "CacheConfig": """gpu_memory_utilization num_gpu_blocks_override num_gpu_blocks
            num_cpu_blocks kv_cache_size_tokens kv_cache_max_concurrency kv_cache_memory_bytes
            enable_extensible_kv_cache _extensible_kv_cache_resolved kv_offloading_size
            kv_offloading_backend enable_prefix_caching prefix_cache_retention_interval
            enable_mamba_shared_prefix_checkpoint""",
        "MultiModalConfig": """mm_processor_cache_gb mm_processor_cache_type
            mm_shm_cache_max_object_size_mb mm_shm_cache_buffer_name mm_tensor_ipc
            mm_ipc_gpu_memory_gb skip_mm_profiling""",
        "LoRAConfig": "max_lora_rank max_expert_lora_rank max_loras max_cpu_loras",
        "EngramConfig": """cpu_offload disk_offload embedding_across_dp dp_shared_memory use_thp
            peer_group_size peer_group_transport peer_group_fetch peer_group_rdma_inflight
            peer_group_thp_dir peer_group_store""",
        "AmdKernelsConfig": "serving_transient_gib",
        "SpeculativeConfig": "max_model_len",
        "envs": """VLLM_CPU_KVCACHE_SPACE VLLM_ROCM_SLEEP_MEM_CHUNK_SIZE VLLM_ROCM_ENGRAM_HIP_VMM
            VLLM_SPARSE_INDEXER_MAX_LOGITS_MB VLLM_SPARSE_INDEXER_MAX_DECODE_LOGITS_MB
            VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE VLLM_MAX_TOKENS_PER_EXPERT_FP4_MOE
            VLLM_DEEPEP_BUFFER_SIZE_MB VLLM_WEIGHT_OFFLOADING_DISABLE_PIN_MEMORY
            VLLM_WEIGHT_OFFLOADING_DISABLE_UVA VLLM_WSL2_ENABLE_PIN_MEMORY VLLM_ENABLE_STARTUP_PLAN
            VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS VLLM_ENABLE_CUDAGRAPH_GC
            VLLM_FLASHINFER_CUTEDSL_MOE_LOCALIZE_FREE_FULL_WEIGHTS VLLM_CONFIDENTIAL_COMPUTE""",
    },
    "They place processes and carry bytes between them: ranks, ports, timeouts and credentials.": {
        "VllmConfig": """kv_transfer_config ec_transfer_config instance_id shutdown_timeout
            watchdog_config""",
        "ParallelConfig": """data_parallel_size data_parallel_size_local data_parallel_rank
            data_parallel_rank_local data_parallel_index data_parallel_master_ip
            data_parallel_rpc_port data_parallel_master_port data_parallel_backend
            data_parallel_coordinator_startup_timeout_seconds data_parallel_external_lb
            data_parallel_hybrid_lb all2all_timeout_seconds enable_shm_tensor_arena
            enable_elastic_ep elastic_ep_max_dp_size disable_nccl_for_dp_synchronization
            ray_workers_use_nsight ray_runtime_env placement_group distributed_executor_backend
            worker_extension_cls master_addr master_port node_rank nnodes numa_bind _numa_bind_auto
            numa_bind_nodes numa_bind_cpus assigned_physical_gpu_ids distributed_timeout_seconds
            cpu_distributed_timeout_seconds rank _data_parallel_master_port_list _coord_store_port
            _api_process_count _api_process_rank enable_fault_tolerance fault_tolerance_config""",
        "envs": """VLLM_HOST_IP VLLM_PORT VLLM_RPC_BASE_PATH LOCAL_RANK CUDA_VISIBLE_DEVICES
            VLLM_LOOPBACK_IP
            VLLM_API_KEY S3_ACCESS_KEY_ID S3_SECRET_ACCESS_KEY S3_ENDPOINT_URL
            AZURE_STORAGE_CONNECTION_STRING AZURE_STORAGE_ACCOUNT_NAME AZURE_STORAGE_ACCOUNT_KEY
            AZURE_STORAGE_ENDPOINT_SUFFIX AZURE_STORAGE_SAS_TOKEN VLLM_ENGINE_READY_TIMEOUT_S
            VLLM_CPU_OMP_THREADS_BIND VLLM_CPU_NUM_OF_RESERVED_CPU VLLM_DISTRIBUTED_USE_SPLIT_GROUP
            VLLM_WORKER_MULTIPROC_METHOD VLLM_KEEP_ALIVE_ON_ENGINE_DEATH VLLM_SKIP_P2P_CHECK
            VLLM_HTTP_TIMEOUT_KEEP_ALIVE VLLM_PP_TRANSPORT VLLM_ENABLE_V1_MULTIPROCESSING
            VLLM_USE_RUST_FRONTEND VLLM_USE_RUST_BENCH VLLM_RUST_FRONTEND_PATH VLLM_SERVER_DEV_MODE
            VLLM_RAY_PER_WORKER_GPUS VLLM_RAY_BUNDLE_INDICES VLLM_RAY_DP_PACK_STRATEGY
            VLLM_RAY_DP_PLACEMENT_NODE_IPS VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY
            VLLM_RAY_EXTRA_ENV_VARS_TO_COPY VLLM_DP_RANK VLLM_DP_RANK_LOCAL VLLM_DP_SIZE
            VLLM_DP_MASTER_IP VLLM_DP_MASTER_PORT VLLM_MSGPACK_ZERO_COPY_THRESHOLD
            VLLM_ALLOW_INSECURE_SERIALIZATION VLLM_NIXL_SIDE_CHANNEL_HOST
            VLLM_NIXL_SIDE_CHANNEL_PORT VLLM_P2P_SIDE_CHANNEL_HOST VLLM_P2P_SIDE_CHANNEL_PORT
            VLLM_P2P_MAX_PEERS VLLM_P2P_HANDSHAKE_TIMEOUT_S VLLM_P2P_IDLE_TIMEOUT_S
            VLLM_P2P_TRANSFER_STALL_TIMEOUT_S VLLM_EC_SIDE_CHANNEL_HOST VLLM_EC_SIDE_CHANNEL_PORT
            VLLM_MOONCAKE_CONNECTOR_TIMEOUT VLLM_MOONCAKE_BOOTSTRAP_PORT
            VLLM_MOONCAKE_STORE_SELECTIVE_LEASE VLLM_MOONCAKE_LOAD_RECV_THREADS
            VLLM_MOONCAKE_DISK_STAGING_USABLE_RATIO VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT
            MOONCAKE_PREFERRED_SEGMENT MOONCAKE_REQUESTER_LOCAL_HOSTNAME VLLM_MQ_MAX_CHUNK_BYTES_MB
            VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS
            VLLM_OBJECT_STORAGE_SHM_BUFFER_NAME VLLM_DEEPEP_HIGH_THROUGHPUT_FORCE_INTRA_NODE
            VLLM_DEEPEP_LOW_LATENCY_USE_MNNVL VLLM_KV_OFFLOAD_MAX_BATCH_DESCRIPTORS
            VLLM_ELASTIC_EP_SCALE_UP_LAUNCH VLLM_ELASTIC_EP_DRAIN_REQUESTS
            VLLM_USE_SIMPLE_KV_OFFLOAD VLLM_USE_SPINLOOP_EXT VLLM_GPU_NIC_PCIE_MAPPING
            VLLM_NIC_SELECTION_VARS VLLM_TPU_USING_PATHWAYS""",
    },
    "They observe: logs, metrics, events, profiles and checks.": {
        "VllmConfig": """observability_config logging_config profiler_config kv_events_config
            ec_events_config""",
        "MultiModalConfig": """mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin
            mm_encoder_fp8_scale_save_every_wrap""",
        "CompilationConfig": """debug_dump_path enabled_custom_ops disabled_custom_ops traced_files
            compilation_time encoder_compilation_time static_forward_context
            static_all_moe_layers""",
        "envs": """VLLM_USAGE_STATS_SERVER VLLM_NO_USAGE_STATS VLLM_DO_NOT_TRACK VLLM_USAGE_SOURCE
            VLLM_CONFIGURE_LOGGING VLLM_LOGGING_CONFIG_PATH VLLM_LOGGING_LEVEL VLLM_LOGGING_STREAM
            VLLM_LOGGING_PREFIX VLLM_LOGGING_COLOR NO_COLOR FORCE_COLOR VLLM_LOG_STATS_INTERVAL
            VLLM_TRACE_FUNCTION VLLM_GPU_SYNC_CHECK VLLM_RINGBUFFER_WARNING_INTERVAL
            VLLM_PATTERN_MATCH_DEBUG VLLM_DEBUG_DUMP_PATH VLLM_DEBUG_LOG_API_SERVER_RESPONSE
            VLLM_LOG_BATCHSIZE_INTERVAL VLLM_DSV41_EXPERT_COUNTS VLLM_MOONCAKE_STORE_TIER_LOG
            VLLM_COMPUTE_NANS_IN_LOGITS VLLM_RAISE_ON_LOGIT_NANS VLLM_PROCESS_NAME_PREFIX
            VLLM_CUSTOM_SCOPES_FOR_PROFILING VLLM_NVTX_SCOPES_FOR_PROFILING VLLM_GC_DEBUG
            VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES VLLM_DEBUG_WORKSPACE VLLM_LOG_MODEL_INSPECTION
            VLLM_DEBUG_MFU_METRICS VLLM_DISABLE_LOG_LOGO VLLM_REQUEST_BODY_LOG_LEVEL
            VLLM_XLA_CHECK_RECOMPILATION""",
    },
    "They build, find, warm up, cache or replay the same kernels.": {
        "CompilationConfig": """cache_dir local_cache_dir compile_cache_save_format splitting_ops
            cudagraph_mm_encoder encoder_cudagraph_token_budgets encoder_cudagraph_max_token_budget
            encoder_cudagraph_max_vision_items_per_batch encoder_cudagraph_max_frames_per_batch
            cudagraph_decoder_replay decoder_replay_cudagraph_capture_sizes
            decoder_replay_trim_threshold compile_sizes compile_ranges_endpoints
            inductor_compile_config cudagraph_mode use_breakable_cudagraph cudagraph_num_of_warmups
            cudagraph_capture_sizes prefill_cudagraph_capture_token_sizes
            max_prefill_cudagraph_capture_tokens decode_cudagraph_capture_request_sizes
            max_decode_cudagraph_capture_requests max_decode_cudagraph_capture_tokens
            cudagraph_copy_inputs cudagraph_specialize_lora max_cudagraph_capture_size
            dynamic_shapes_config fast_moe_cold_start""",
        "KernelConfig": "enable_rocm_aiter_gemm_warmup enable_cutedsl_warmup enable_jit_warmup",
        "AmdKernelsConfig": "prefill_warmup",
        "LoRAConfig": "specialize_active_lora",
        "SpeculativeConfig": "enforce_eager",
        "envs": """VLLM_MAIN_CUDA_VERSION MAX_JOBS NVCC_THREADS VLLM_USE_PRECOMPILED
            VLLM_USE_PRECOMPILED_RUST VLLM_SKIP_PRECOMPILED_VERSION_SUFFIX VLLM_SKIP_VERSION_SUFFIX
            VLLM_DOCKER_BUILD_CONTEXT VLLM_BUILD_COMMIT VLLM_BUILD_PIPELINE VLLM_BUILD_URL
            VLLM_IMAGE_TAG CMAKE_BUILD_TYPE VERBOSE VLLM_CONFIG_ROOT VLLM_CACHE_ROOT CUDA_HOME
            VLLM_NCCL_SO_PATH VLLM_NCCL_INCLUDE_PATH VLLM_CUDART_SO_PATH LD_LIBRARY_PATH
            VLLM_ENABLE_CUDA_COMPATIBILITY VLLM_CUDA_COMPATIBILITY_PATH VLLM_ASSETS_CACHE
            VLLM_ASSETS_CACHE_MODEL_CLEAN VLLM_XLA_CACHE_PATH VLLM_USE_STANDALONE_COMPILE
            VLLM_CUDAGRAPH_WARMUP_ONCE_PER_REGIME VLLM_USE_BREAKABLE_CUDAGRAPH VLLM_USE_AOT_COMPILE
            VLLM_USE_BYTECODE_HOOK VLLM_FORCE_AOT_LOAD VLLM_USE_MEGA_AOT_ARTIFACT
            VLLM_COMPILE_ON_ONE_RANK VLLM_DISABLE_COMPILE_CACHE VLLM_COMPILE_CACHE_SAVE_FORMAT
            VLLM_USE_LAYERNAME VLLM_TRITON_JIT_WARMUP_NUM_THREADS VLLM_DEEP_GEMM_WARMUP
            VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR VLLM_HAS_FLASHINFER_CUBIN VLLM_CPU_CI_ENV""",
    },
}

# These only order, tile or fuse the same arithmetic, as another batch size does, and vLLM derives
# many of them from harmless settings. They go into the namespace only under VLLM_BATCH_INVARIANT,
# which promises bitwise identical results.
ROUNDING = {
    "CompilationConfig": """mode backend custom_ops ir_enable_torch_wrap compile_mm_encoder
        use_inductor_graph_partition pass_config""",
    "KernelConfig": """ir_op_priority enable_flashinfer_autotune
        enable_flashinfer_mm_encoder_autotune enable_rocm_segmented_attn_autotune""",
    "AttentionConfig": """flash_attn_max_num_splits_for_cuda_graph tokenspeed_mla_min_split_kv
        tq_max_kv_splits_for_cuda_graph flex_attn_block_m flex_attn_block_n flex_attn_q_block_size
        flex_attn_kv_block_size""",
    "ParallelConfig": """disable_custom_all_reduce dcp_comm_backend dcp_q_replicate enable_eplb
        eplb_config expert_placement_strategy""",
    "MultiModalConfig": "mm_encoder_tp_mode",
    "LoRAConfig": "split_k_reduction fully_sharded_loras",
    "SpeculativeConfig": "draft_enable_eplb resolved_draft_num_redundant_experts",
    "envs": """VLLM_TUNED_CONFIG_FOLDER VLLM_TRITON_FORCE_FIRST_CONFIG
        VLLM_FLASHINFER_AUTOTUNE_SKIP_OPS VLLM_ENABLE_INDUCTOR_MAX_AUTOTUNE
        VLLM_ENABLE_INDUCTOR_COORDINATE_DESCENT_TUNING VLLM_DISABLE_PYNCCL VLLM_USE_NCCL_SYMM_MEM
        VLLM_ALLREDUCE_USE_SYMM_MEM VLLM_ALLREDUCE_USE_FLASHINFER VLLM_FLASHINFER_ALLREDUCE_BACKEND
        VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC VLLM_USE_DIRECT_DCP_A2A VLLM_USE_DIRECT_DCP_Q_GATHER
        VLLM_USE_DIRECT_DCP_KV_GATHER VLLM_DCP_Q_REPLICATE""",
}

# These count, and hold no secret, so a manifest may show their values.
COUNTED = {
    "VllmConfig": """model_config cache_config parallel_config attention_config engram_config
        mamba_config kernel_config lora_config speculative_config diffusion_config
        compilation_config num_hash_lookahead_tokens additional_config""",
    "ModelConfig": """hf_config dtype max_model_len quantization quantization_config code_revision
        disable_sliding_window model_class_overrides model_impl multimodal_config""",
    "CacheConfig": """cache_dtype prefix_caching_hash_algo kv_cache_dtype_skip_layers
        sliding_window_cache_dtype mamba_cache_dtype mamba_ssm_cache_dtype replayssm_buffer_len
        use_replayssm use_kda_recoverssm kv_sharing_fast_prefill swa_bounded_replay""",
    "ParallelConfig": """tensor_parallel_size prefill_context_parallel_size
        decode_context_parallel_size cp_kv_cache_interleave_size enable_hc_sp
        enable_expert_parallel all2all_backend mori_ep_v2 worker_cls""",
    "AttentionConfig": """minimax_m3_msa_decode_backend flash_attn_version use_trtllm_attention
        disable_flashinfer_q_quantization mla_prefill_backend use_prefill_query_quantization
        flashinfer_paged_backend trtllm_ragged_backend indexer_kv_dtype indexer_decode_cp
        indexer_sparse_logits indexer_logits_dtype sparse_mla_shard_q sparse_mla_shard_q_mode
        sparse_mla_shard_q_min_tokens minimax_m3_indexer_cp hisparse_config use_non_causal
        sparse_mla_force_mqa""",
    "MambaConfig": """backend enable_stochastic_rounding stochastic_rounding_philox_rounds
        ssu_algorithm prefill_backend""",
    "KernelConfig": """deepep_v2_do_expand deepep_v2_do_cpu_sync monokernel amd_kernels moe_backend
        step5_attention_backend sparse_indexer_topk_backend flashinfer_sparse_mla_kernel
        linear_backend linear_backend_per_quant rdna_hybrid_w4a16_prefill_dequant
        b12x_moe_uncompressed_scales""",
    "AmdKernelsConfig": "enabled disabled_routes indexer_max_ctx",
    "CompilationConfig": "inductor_passes",
    "MultiModalConfig": """media_io_kwargs mm_processor_kwargs mm_device_do_normalize
        mm_encoder_only mm_encoder_attn_backend mm_encoder_attn_dtype video_pruning_rate
        video_pruning_method""",
    "LoRAConfig": "enable_embedding_modules enable_mixed_moe_lora_format enable_moe_shared_loras",
    "SpeculativeConfig": """method custom_method draft_model_config draft_tensor_parallel_size
        draft_decode_context_parallel_size quantization moe_backend attention_backend kv_cache_dtype
        index_share_for_mtp_iteration parallel_drafting prefill_context_kv_only
        speculator_options""",
    "DiffusionConfig": "canvas_length max_denoising_steps model_options",
    "envs": """VLLM_BATCH_INVARIANT VLLM_FLOAT32_MATMUL_PRECISION VLLM_SSM_CONV_STATE_LAYOUT
        VLLM_MLA_DISABLE VLLM_PLUGINS VLLM_VIDEO_LOADER_BACKEND VLLM_MEDIA_CONNECTOR
        VLLM_REPLICATE_EMBED VLLM_TRITON_USE_TD VLLM_CPU_ATTN_SPLIT_KV VLLM_ZENTORCH_WEIGHT_PREPACK
        VLLM_CPU_INT4_W4A8 VLLM_XLA_USE_SPMD VLLM_USE_FUSED_MQA_TOPK VLLM_USE_TRITON_AWQ
        VLLM_DISABLED_KERNELS VLLM_USE_HW_AGNOSTIC VLLM_ENABLE_FLA_PACKED_RECURRENT_DECODE
        VLLM_GDN_DECODE_KERNEL VLLM_USE_OINK_OPS VLLM_MXFP4_EMULATION_DEQUANT_AT_LOAD
        VLLM_MXFP8_EMULATION_DEQUANT_AT_LOAD VLLM_RESIDUAL_SP_MIN_TOKENS VLLM_FP8_MOE_REQUANT
        VLLM_FP8_MOE_REQUANT_ACT VLLM_MARLIN_USE_ATOMIC_ADD VLLM_HUMMING_ONLINE_QUANT_CONFIG
        VLLM_HUMMING_INPUT_QUANT_CONFIG VLLM_HUMMING_USE_F16_ACCUM VLLM_HUMMING_MOE_GEMM_TYPE
        VLLM_DEEPEPLL_NVFP4_DISPATCH VLLM_USE_DEEP_GEMM VLLM_MOE_USE_DEEP_GEMM
        VLLM_USE_DEEP_GEMM_E8M0 VLLM_USE_DEEP_GEMM_TMA_ALIGNED_SCALES
        VLLM_USE_FUSED_MOE_GROUPED_TOPK VLLM_MOE_SKIP_PADDING VLLM_STEP5_SHARD_SP_SHARED_EXPERT
        VLLM_KIMI_K3_SHARD_SP_SHARED_EXPERT VLLM_KIMI_K3_HYBRID_EP_MOE
        VLLM_KIMI_K3_LOW_LATENCY_DECODE VLLM_KIMI_K3_AUX_ATTN_RES_STREAM VLLM_KIMI_K3_GEMM_AR
        VLLM_ENABLE_GEMM_RS VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER VLLM_B12X_MOE_FP4_FORCE_A16
        VLLM_STRICT_QUANT_SCHEME VLLM_USE_FLASHINFER_MOE_INT4 VLLM_USE_LOCALITY_DOMAINS
        VLLM_MOE_LOCALIZE_BACKFILL VLLM_FLASHINFER_MOE_A2A_LOW_PRECISION_COMBINE
        VLLM_MOE_ROUTING_SIMULATION_STRATEGY VLLM_MORI_EP_V2
        VLLM_MORI_DISPATCH_INTER_KERNEL_SWITCH_THRESHOLD VLLM_DEEPEP_V2_ALLOW_HYBRID_MODE
        VLLM_DEEPEP_V2_ALLOW_MULTIPLE_REDUCTION VLLM_DISABLE_DSV4_MEGAMOE_SHARED_EXPERT_FUSION
        VLLM_SKINNY_GEMM_MAX_WEIGHT_BYTES VLLM_XPU_SUPPORT_FP8_QUERY VLLM_XPU_INC_WNA16_BACKEND
        VLLM_ENABLE_HPC_OPS VLLM_ROCM_USE_AITER VLLM_ROCM_USE_AITER_CUSTOM_AR
        VLLM_ROCM_MUSE_MOE_REDUCE_DTYPE VLLM_ROCM_MUSE_MOE_ONLINE_QUANT VLLM_ROCM_MUSE_SP_MIN_TOKENS
        VLLM_ROCM_USE_AITER_LINEAR VLLM_ROCM_USE_AITER_LINEAR_HIPBMM VLLM_ROCM_USE_AITER_MOE
        VLLM_ROCM_USE_AITER_MOE_SITUV2 VLLM_ROCM_USE_AITER_MOE_A4W4_DSV4
        VLLM_ROCM_AITER_MOE_DISPATCH_POLICY VLLM_ROCM_USE_AITER_RMSNORM VLLM_ROCM_USE_AITER_MLA
        VLLM_ROCM_AITER_MLA_ASM_PADDING VLLM_ROCM_USE_AITER_MHA
        VLLM_ROCM_USE_AITER_TRITON_SPARSE_MLA VLLM_ROCM_USE_AITER_FLYDSL_SPARSE_MLA
        VLLM_ROCM_AITER_FLYDSL_SPARSE_MLA_MIN_TOKENS VLLM_ROCM_USE_AITER_TRITON_ROPE
        VLLM_ROCM_USE_AITER_FP8BMM VLLM_ROCM_USE_AITER_FP4BMM VLLM_ROCM_USE_AITER_UNIFIED_ATTENTION
        VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS VLLM_ROCM_USE_AITER_TRITON_GEMM
        VLLM_ROCM_USE_SKINNY_GEMM VLLM_ROCM_FP8_PADDING VLLM_ROCM_MOE_PADDING
        VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT VLLM_ROCM_QUICK_REDUCE_QUANTIZATION
        VLLM_ROCM_QUICK_REDUCE_CAST_BF16_TO_FP16 VLLM_ROCM_QUICK_REDUCE_MAX_SIZE_BYTES_MB
        VLLM_ROCM_QUICK_REDUCE_MIN_SIZE_BYTES_MB VLLM_ROCM_QUICK_REDUCE_QUANTIZATION_MIN_SIZE_KB
        VLLM_ROCM_PARALLEL_INDEX_TOPK VLLM_ROCM_VIT_FP8_PAD_HEAD_DIM
        VLLM_ROCM_FP8_MFMA_PAGE_ATTN""",
}

# `vllm.envs` does not know these. vLLM's models, or the libraries beneath them, read them directly.
OTHER_VARIABLES = """NVIDIA_TF32_OVERRIDE TORCH_ALLOW_TF32_CUBLAS_OVERRIDE TRITON_F32_DEFAULT
    FLA_TRIL_PRECISION FLA_USE_FAST_OPS MINIMAX_KVFP4_FP8_PAIR_DEQUANT ZAYA_SF_TRTLLM_BF16
    VLLM_ML4_FUSIONS XHS_VIDEO_JPEG_QUALITY"""
