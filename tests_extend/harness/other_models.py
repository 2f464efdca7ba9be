"""Models that are made of Megatron's transformer block, but are no `GPTModel`, BERT or T5."""

from dataclasses import replace

from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_layer_local_spec,
    get_gpt_layer_with_transformer_engine_spec,
)
from megatron.core.models.multimodal.llava_model import LLaVAModel
from megatron.core.models.vision import vit_layer_specs
from megatron.core.models.vision.clip_vit_model import CLIPViTModel
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.enums import ModelType
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.transformer_block import TransformerBlock

PICTURE = {"img_h": 9, "img_w": 12, "patch_dim": 3}
#: A picture is 13 tokens with its class token, and 12 without.
PICTURE_TOKENS = 12


class OwnModel(LanguageModule):
    def __init__(self, config, spec, vocabulary, length):
        super().__init__(config)
        self.pre_process = self.post_process = True
        self.share_embeddings_and_output_weights = False
        self.model_type = ModelType.encoder_or_decoder
        self.embedding = LanguageModelEmbedding(config, vocabulary, length)
        self.decoder = TransformerBlock(config, spec)
        self.output_layer = ColumnParallelLinear(
            config.hidden_size, vocabulary, config=config, init_method=config.init_method
        )
        self.setup_embeddings_and_output_layer()

    def set_input_tensor(self, tensor):
        pass

    def forward(self, input_ids, position_ids, attention_mask, labels):
        hidden = self.decoder(self.embedding(input_ids, position_ids), attention_mask)
        return self.compute_language_model_loss(labels, self.output_layer(hidden)[0])


def _language_spec(case):
    return (
        get_gpt_layer_with_transformer_engine_spec if case.te_spec else get_gpt_layer_local_spec
    )()


def _vision_spec(case):
    kind = "transformer_engine" if case.te_spec else "local"
    return getattr(vit_layer_specs, f"get_vit_layer_with_{kind}_spec")()


def own(case, config, stock, options):
    return OwnModel(config, _language_spec(case), case.vocabulary, max(case.lengths))


def clip(case, config, stock, options):
    return CLIPViTModel(config, _vision_spec(case), **PICTURE)


def llava(case, config, stock, options):
    """The tower has 7 heads, whatever the language model has. Stock never splits its sequence."""
    heads = {"num_attention_heads": 7, "num_query_groups": 7}
    vision = replace(config, hidden_size=21, ffn_hidden_size=29, sequence_parallel=False, **heads)
    vision.vision_model_type = "clip"
    model = LLaVAModel(
        language_transformer_config=config,
        language_transformer_layer_spec=_language_spec(case),
        language_vocab_size=case.vocabulary,
        language_max_sequence_length=max(case.lengths) + PICTURE_TOKENS,
        vision_transformer_config=vision,
        vision_transformer_layer_spec=_vision_spec(case),
        drop_vision_class_token=True,
        vision_projection_config=replace(config, ffn_hidden_size=31, sequence_parallel=False),
        vision_projection_layer_spec=MLPSubmodules(
            linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear
        ),
        language_position_embedding_type="rope",
        **PICTURE,
    )
    model.model_type = ModelType.encoder_or_decoder  # as megatron.training sets it
    return model
