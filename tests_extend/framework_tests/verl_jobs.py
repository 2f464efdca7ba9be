"""Drives verl's Megatron engine on a rank, as verl's workers do."""

import json
import os
from contextlib import nullcontext
from functools import cache
from unittest import mock

import numpy
import torch

from tests_extend.commons import forget_groups, set_random_seed

LENGTHS, TEMPERATURE = (13, 7, 9, 4), 0.7
_PLAIN = {"attention_backend": "auto", "moe_permute_fusion": False}


def sequences(vocabulary):
    generator = torch.Generator().manual_seed(0)
    drawn = [torch.randint(vocabulary, (n,), generator=generator) for n in LENGTHS]
    drawn[0][5] = vocabulary - 1  # next to the spare columns
    return drawn


@cache
def _interpret_fused_kernels():
    """Triton's interpreter runs them on the CPU, but verl asserts that their input is on a GPU."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
    from verl.utils.kernel import kernels

    def splat(builder, block, scalar):  # Triton 3.9's turns the result of a comparison into an int.
        return TensorHandle(numpy.full(block.shape, scalar.data), scalar.dtype.scalar)

    InterpreterBuilder.create_splat = splat
    for name in ("efficient_entropy_forward", "efficient_entropy_backward"):
        vars(kernels)[name] = mock.patch.object(torch.Tensor, "is_cuda", True)(vars(kernels)[name])


def seeded_adapters():
    """Building a model moves the random streams by amounts that depend on the TP size."""
    from megatron.bridge.peft.base import PEFT

    def seeded(*args, add=PEFT.__call__, **options):
        set_random_seed(0)
        return add(*args, **options)

    return mock.patch.object(PEFT, "__call__", seeded)


def start(folder, critic=False, overrides=None, lora=None, replay="disabled", **options):
    from verl.trainer.config import CheckpointConfig
    from verl.workers.config import HFModelConfig, McoreEngineConfig, McoreOptimizerConfig
    from verl.workers.config.engine import EngineRouterReplayConfig
    from verl.workers.engine.megatron import transformer_impl

    if options.get("use_fused_kernels"):
        _interpret_fused_kernels()
    rope = json.loads((folder / "config.json").read_text())
    model = HFModelConfig(
        path=str(folder),
        model_type="value_model" if critic else "language_model",
        # mbridge looks for it where transformers 4 kept it.
        override_config={"rope_theta": rope.get("rope_parameters", rope).get("rope_theta")},
        **({"lora": lora} if lora else {}),
    )
    engine = McoreEngineConfig(
        override_transformer_config=_PLAIN | (overrides or {}),
        router_replay=EngineRouterReplayConfig(mode=replay),
        **{"vanilla_mbridge": True} | options,
    )
    vars(engine)["dtype"] = "fp32"  # Only its config objects, and bf16 would hide a small fault.
    optimizer = McoreOptimizerConfig(
        lr=1e-2,
        lr_decay_style="constant",
        weight_decay=0.0,
        total_training_steps=9,
        override_optimizer_config={"adam_eps": 1e-4},
    )
    name = "MegatronEngineWithValueHead" if critic else "MegatronEngineWithLMHead"
    made = getattr(transformer_impl, name)(model, engine, optimizer, CheckpointConfig())
    with seeded_adapters() if lora else nullcontext():
        made.initialize()
    return made


def batch(engine, size, routes=None):
    from verl.utils import tensordict_utils

    drawn = sequences(engine.model_config.hf_config.vocab_size)
    tensors = {
        "input_ids": drawn,
        "position_ids": [torch.arange(len(ids)) for ids in drawn],
        "loss_mask": [torch.ones_like(ids) for ids in drawn],
    }
    settings = {
        "temperature": TEMPERATURE,
        "calculate_entropy": True,
        "use_dynamic_bsz": False,
        "micro_batch_size_per_gpu": size,
        "enable_routing_replay": engine.enable_routing_replay,
    }
    tensors |= {} if routes is None else {"routed_experts": routes}
    nested = {k: torch.nested.as_nested_tensor(v, layout=torch.jagged) for k, v in tensors.items()}
    return tensordict_utils.get_tensordict(nested, settings)


def loss_of(log_probs, entropy):
    return -(log_probs.sum() + 0.1 * entropy.sum()) / sum(LENGTHS)


def _loss(model_output, data, dp_group):
    return loss_of(*_but_the_last(model_output)), {}


def _but_the_last(outputs):
    """A sequence's last token has no next one."""
    return [torch.cat([row[:-1] for row in outputs[k].unbind()]) for k in ("log_probs", "entropy")]


def infer(engine, size):
    with engine.eval_mode():
        output = engine.infer_batch(batch(engine, size))
    return _but_the_last(output["model_output"]) if output else None


def step(engine, size=2, routes=None):
    with engine.train_mode():
        engine.train_batch(batch(engine, size, routes), _loss)


def for_rollout(engine):
    return {name: each.cpu().clone() for name, each in engine.get_per_tensor_param()[0]}


def infer_and_step(folder, options):
    """With a reference model beside the actor, as in one of verl's workers."""
    forget_groups()
    actor = start(folder, **options)
    reference = start(folder, forward_only=True, **options)
    before = for_rollout(actor)
    inferred = [infer(actor, size) for size in (1, 2)]
    step(actor)
    return [*inferred, infer(reference, 2)], before, for_rollout(actor)


def two_steps(folder, options, save=None, load=None):
    """The weights after them. A run that loads takes its first step from the checkpoint."""
    forget_groups()
    engine = start(folder, **options)
    if load:
        engine.load_checkpoint(str(load), del_local_after_load=False)
    else:
        step(engine)
    if save:
        engine.save_checkpoint(str(save), global_step=1)
    step(engine)
    return for_rollout(engine)


def step_on_other_routes(folder, options):
    """Records each token's experts, and trains with their neighbours replayed in their place."""
    forget_groups()
    engine = start(folder, replay="R2", **options)
    with engine.eval_mode():
        recorded = engine.infer_batch(batch(engine, 2))["model_output"]["routed_experts"].unbind()
    step(engine, routes=[(each + 1) % engine.tf_config.num_moe_experts for each in recorded])
    return torch.cat(recorded), for_rollout(engine)


def sft(words):
    """verl's own trainer, which needs no Ray."""
    from hydra import compose, initialize_config_module
    from verl.trainer.sft_trainer import SFTTrainer

    class InFloat32(SFTTrainer):
        def _build_config(self):
            super()._build_config()
            vars(self.engine_config)["dtype"] = "fp32"

    forget_groups()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # Its worker only reads them.
    with initialize_config_module("verl.trainer.config", version_base=None):
        trainer = InFloat32(compose("sft_trainer_engine", words))
    trainer.fit()
    return for_rollout(trainer.engine)
