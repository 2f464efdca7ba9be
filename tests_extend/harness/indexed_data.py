"""A Hugging Face tokenizer, and short documents indexed as Megatron's tools would."""

import numpy
import tokenizers
import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from transformers import PreTrainedTokenizerFast

VOCABULARY = 104
END = VOCABULARY - 1


def save_tokenizer(folder):
    words = [*(f"w{number}" for number in range(END)), "<end>"]
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "w0")
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model), eos_token="<end>"
    ).save_pretrained(folder)
    return folder


def save_documents(prefix, count=400):
    """Some have nothing but their end."""
    builder, generator = IndexedDatasetBuilder(f"{prefix}.bin", numpy.uint16), torch.Generator()
    for length in torch.randint(20, (count,), generator=generator.manual_seed(0)).tolist():
        tokens = [*torch.randint(END, (length,), generator=generator).tolist(), END]
        builder.add_document(numpy.array(tokens), [len(tokens)])
    builder.finalize(f"{prefix}.idx")
    return prefix
