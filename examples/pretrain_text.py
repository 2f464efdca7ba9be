"""An entry script for megatron.training that trains on a text file, by default on its bytes.

It knows nothing of mindspeed-tp; `mindspeed-tp run` brings that. See pretrain_text.sh.
"""

from pathlib import Path

import torch
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.training import arguments, get_args, pretrain


class Passages(torch.utils.data.Dataset):
    """Passages from all over the file. A passage depends on its index alone."""

    def __init__(self, size, seed):
        args = get_args()
        text = Path(args.text_file).read_bytes()
        if args.text_tokenizer:
            from transformers import AutoTokenizer

            text = AutoTokenizer.from_pretrained(args.text_tokenizer).encode(text.decode())
        self.corpus = torch.tensor(list(text))
        self.size, self.seed, self.length = size, seed, args.seq_length + 1

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(3 * index + self.seed)
        start = torch.randint(len(self.corpus), (), generator=generator)
        return self.corpus[(start + torch.arange(self.length)) % len(self.corpus)]


def datasets(sizes, vp_stage=None):
    return [Passages(size, seed) if size else None for seed, size in enumerate(sizes)]


datasets.is_distributed = True  # Every rank reads the file, so no batch is broadcast.


def forward_step(batches, model):
    text = next(batches).cuda()
    positions = torch.arange(text.size(1) - 1, device=text.device).expand(len(text), -1)
    tokens, positions, labels = map(own_context, (text[:, :-1], positions, text[:, 1:]))
    return model(tokens, positions, None, labels=labels), summed_loss


def own_context(rows):
    """With context parallelism, a rank has one chunk from each end of the sequence."""
    group = parallel_state.get_context_parallel_group()
    if group.size() == 1:
        return rows
    chunks = rows.chunk(2 * group.size(), dim=1)
    return torch.cat([chunks[group.rank()], chunks[-1 - group.rank()]], dim=1)


def summed_loss(losses):
    total, tokens = losses.float().sum(), losses.new_tensor(losses.numel(), dtype=torch.int)
    return total, tokens, {"lm loss": torch.stack([total.detach(), tokens])}


def add_flags(parser):
    parser.add_argument("--text-file", required=True)
    parser.add_argument("--text-tokenizer", help="a Hugging Face name or folder")
    return parser


def build_model(pre_process=True, post_process=True, vp_stage=None, **_):
    """Megatron 0.16 leaves this to the script."""
    args = get_args()
    config = arguments.core_transformer_config_from_args(args)
    te = args.transformer_impl == "transformer_engine"
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(
        config, te, args.normalization, vp_stage=vp_stage
    )
    return GPTModel(
        config,
        spec,
        args.padded_vocab_size,
        args.max_position_embeddings,
        pre_process,
        post_process,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_base=args.rotary_base,
        rotary_percent=args.rotary_percent,
        rope_scaling=args.use_rope_scaling,
        mtp_block_spec=gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, te, vp_stage),
        vp_stage=vp_stage,
    )


def main(datasets=datasets, forward_step=forward_step, add_flags=add_flags):
    kind = ModelType.encoder_or_decoder
    if not hasattr(arguments, "parse_and_validate_args"):
        pretrain(datasets, build_model, kind, forward_step, extra_args_provider=add_flags)
    else:
        from megatron.training import argument_utils, global_vars

        args = arguments.parse_and_validate_args(extra_args_provider=add_flags)
        if args.hybrid_layer_pattern:
            model = argument_utils.hybrid_config_from_args(args)
        else:
            model = argument_utils.gpt_config_from_args(args)
        config = argument_utils.pretrain_cfg_container_from_args(args, model)
        if hasattr(global_vars, "set_run_config"):  # from Megatron 0.21 on
            global_vars.set_run_config(config)
        pretrain(config, datasets, kind, forward_step)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
