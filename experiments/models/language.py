"""Language models, cut in two before their output layer."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..base.errors import ExperimentError, MissingDataError


class LanguageModel(NamedTuple):
    module: nn.Module
    encode: Callable[[str], list[int]]
    features: Callable[[Tensor], Tensor]  # Tokens (B, T) to the output layer's input (B, T, D).
    head: nn.Linear


def pretrained(name: str) -> LanguageModel:
    try:
        import transformers
    except ImportError:
        raise ExperimentError("this needs transformers: pip install '.[language]'") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, use_safetensors=True
        ).float()
    except OSError as error:
        cause = str(error).splitlines()[0]
        raise MissingDataError(
            f"model={name} could not be loaded ({cause}). It may also be a folder."
        ) from None
    for parent in [*model.modules()]:
        for key, child in parent.named_children():
            if type(child).__name__ == "NewGELUActivation":  # The same function, in one pass.
                setattr(parent, key, nn.GELU("tanh"))
    return LanguageModel(
        model,
        tokenizer.encode,
        lambda tokens: model.base_model(tokens, use_cache=False).last_hidden_state,
        model.get_output_embeddings(),
    )


def embed_sparsely(model: LanguageModel) -> None:
    """A tied embedding's gradient is then added into the output layer's, and is no second table."""
    for module in model.module.modules():
        if isinstance(module, nn.Embedding) and module.weight is model.head.weight:
            module.sparse = True


def tiny(width: int = 32) -> LanguageModel:
    """A byte-level stand-in, with tied weights."""
    embedding, recurrence = nn.Embedding(256, width), nn.GRU(width, width, batch_first=True)
    head = nn.Linear(width, 256, bias=False)
    head.weight = embedding.weight
    with torch.no_grad():
        head.weight.mul_(0.3)
    return LanguageModel(
        nn.ModuleList([embedding, recurrence, head]),
        lambda text: list(text.encode()),
        lambda tokens: recurrence(embedding(tokens))[0],
        head,
    )
