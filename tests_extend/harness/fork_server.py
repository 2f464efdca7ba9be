"""The server that ranks are forked from. What it has imported, no rank must import again."""

from multiprocessing import forkserver

from mindspeed_tp.backends import current_backend

#: The server passes over those that this Megatron version lacks.
SLOW_TO_IMPORT = (
    "pytest",
    "hypothesis",
    "tests_extend.harness.training",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "megatron.core.models.gpt.experimental_attention_variant_module_specs",
    "megatron.core.tokenizers.text",
    "megatron.training",
)


def start(modules=SLOW_TO_IMPORT):
    """Does nothing if a server runs already."""
    if current_backend().is_host:
        forkserver.set_forkserver_preload(["mindspeed_tp.local_ranks.preload", *modules])
        forkserver.ensure_running()


def stop():
    forkserver._forkserver._stop()
