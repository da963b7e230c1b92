from strata_vllm.cli import app

app(prog_name="strata")
