"""Reads how sentence-transformers makes a vector or a score of a model's states: pooling, prompts and truncation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pyweb.errors import LoadError, Unsupported
from pyweb.weights.parsing import damaged, is_count, json_object, json_value

DENSE_FOLDERS = ("2_Dense", "3_Dense", "4_Dense")
_MODULES, _POOLING, _TRANSFORMER, _PROMPTS = (
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
POOLING_FILES = (_MODULES, _POOLING, _TRANSFORMER, _PROMPTS, *(f"{folder}/config.json" for folder in DENSE_FOLDERS))
_MODES = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "lasttoken"}
"""The supported pooling modes, keyed by the `pooling_mode_*` flag that older files use for each."""
_CROSS_ENCODERS = [
    f"{family}ForSequenceClassification" for family in ("Bert", "Roberta", "XLMRoberta", "ModernBert", "MPNet")
]

_Read = Callable[[str], dict[str, Any]]
"""Parses one of the model's JSON files. One that is missing is empty."""


@dataclass(frozen=True)
class DenseModule:
    folder: str
    outputs: int
    bias: bool
    activation: str


@dataclass(frozen=True)
class Reranker:
    activation: str
    """What takes the classifier's logit to the score."""
    token_types: bool
    """Whether the model is told which text of the pair each token is from."""
    prompt: str
    """What goes before the query."""


@dataclass(frozen=True)
class Pooling:
    mode: str
    includes_prompt: bool
    dense: Sequence[DenseModule]
    normalize: bool
    lowercase: bool
    max_seq_length: int | None
    truncates_left: bool
    width: int | None
    """`truncate_dim`: how many leading dimensions of an embedding are kept. None keeps all."""
    prompts: Mapping[str, str]
    """The prefix for each kind of text, `query` and `document`."""
    reranker: Reranker | None
    """Set for a cross-encoder, which scores pairs of texts and embeds nothing."""


def read_pooling(files: Mapping[str, bytes], model: str) -> Pooling | None:
    """Returns None for a model that is made neither for embedding nor for reranking."""

    def read(name: str) -> dict[str, Any]:
        return json_object(files.get(name, b"{}"), f"{model}/{name}")

    modules = _module_names(files[_MODULES], f"{model}/{_MODULES}") if _MODULES in files else None
    config, transformer, settings = read("config.json"), read(_TRANSFORMER), read(_PROMPTS)
    prompts = _prompts(settings, f"{model}/{_PROMPTS}")
    reranker, dense = None, []
    if architecture(config) in _CROSS_ENCODERS and modules in (None, ["Transformer"]):
        reranker = _reranker(read, prompts["default"], model)
        pooling = {"pooling_mode": config.get("classifier_pooling", "cls")}
    elif modules is None and architecture(config).endswith("ForMaskedLM"):
        pooling = {"pooling_mode": "mean"}  # as sentence-transformers pools an encoder that was only pretrained
    elif modules is None:
        return None
    else:
        folders = _dense_folders(modules, settings.get("model_type"), model)
        for name in _POOLING, *(f"{folder}/config.json" for folder in folders):
            if name not in files:
                raise LoadError(f"{model} lacks {name}, which says how it is pooled; download the model again")
        pooling, dense = read(_POOLING), [_dense(read, folder, model) for folder in folders]
    max_seq_length = transformer.get("max_seq_length")
    if max_seq_length is not None and not (is_count(max_seq_length) and max_seq_length > 2):
        raise damaged(f"{model}/{_TRANSFORMER}", "its max_seq_length is not a number of tokens")
    width = settings.get("truncate_dim")
    if width is not None and not (is_count(width) and width > 0):
        raise damaged(f"{model}/{_PROMPTS}", "its truncate_dim is not a width")
    return Pooling(
        mode=_mode(pooling, model),
        includes_prompt=bool(pooling.get("include_prompt", True)),
        dense=dense,
        normalize="Normalize" in (modules or ()),
        lowercase=bool(transformer.get("do_lower_case")),
        max_seq_length=max_seq_length,
        truncates_left=read("tokenizer_config.json").get("truncation_side") == "left",
        width=width,
        prompts=prompts,
        reranker=reranker,
    )


def architecture(config: Mapping[str, Any]) -> str:
    """The class of Transformers that saved the model, such as `BertForSequenceClassification`."""
    match config.get("architectures"):
        case [str(name), *_]:
            return name
    return ""


def _module_names(data: bytes, where: str) -> list[str]:
    try:
        return [module["type"].rpartition(".")[2] for module in json_value(data, where)]
    except (TypeError, KeyError, AttributeError):
        raise damaged(where, "it is not a list of modules") from None


def _dense_folders(modules: list[str], kind: object, model: str) -> Sequence[str]:
    """Checks that the modules make an embedding model, and returns the folders of its Dense modules."""
    folders = DENSE_FOLDERS[: modules.count("Dense")]
    runnable = ["Transformer", "Pooling", *["Dense"] * len(folders)]
    if modules not in (runnable, [*runnable, "Normalize"]) or kind == "CrossEncoder":
        raise Unsupported(
            f"{model} is made of the modules {', '.join(modules)!r:.100}; pyweb embeds with Transformer, Pooling, "
            f"Dense and Normalize, and reranks with an encoder's own classifier"
        )
    return folders


def _dense(read: _Read, folder: str, model: str) -> DenseModule:
    config, where = read(f"{folder}/config.json"), f"{model}/{folder}/config.json"
    usual = {
        "use_residual": False,
        "module_input_name": "sentence_embedding",
        "module_output_name": "sentence_embedding",
    }
    for name, value in usual.items():
        if config.get(name) not in (None, value):
            raise Unsupported(f"{name} in {where} is not supported; pyweb runs Dense modules that leave it unset")
    if not (is_count(outputs := config.get("out_features")) and outputs):
        raise damaged(where, "its out_features is not a width")
    activation = _activation(config.get("activation_function", "torch.nn.Tanh"))
    return DenseModule(folder, outputs, bool(config.get("bias", True)), activation)


def _reranker(read: _Read, prompt: str, model: str) -> Reranker:
    config, tokenizer = read("config.json"), read("tokenizer_config.json")
    labels = len(config["id2label"]) if isinstance(config.get("id2label"), dict) else config.get("num_labels", 2)
    if labels != 1:
        raise Unsupported(f"{model} is a classifier with {labels!r:.20} labels; pyweb runs rerankers, which have one")
    # Each of three generations of sentence-transformers has its own place for the activation.
    section = config.get("sentence_transformers")
    activation = (
        read(_PROMPTS).get("activation_fn")
        or (isinstance(section, dict) and section.get("activation_fn"))
        or config.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
    # Transformers passes on token types only if the tokenizer lists them, as BERT's class does by default.
    is_bert = config.get("model_type") == "bert"
    own_class = str(tokenizer.get("tokenizer_class") or "Bert").startswith(("Bert", "Electra"))
    inputs = tokenizer.get("model_input_names")
    typed = "token_type_ids" in inputs if isinstance(inputs, list) else is_bert and own_class
    return Reranker(_activation(activation), typed and config.get("type_vocab_size", 2 if is_bert else 1) != 1, prompt)


def _activation(path: object) -> str:
    """`torch.nn.modules.activation.Tanh` is `tanh`. A class from elsewhere keeps its path, and is refused by that."""
    return str(path).rpartition(".")[2].lower() if str(path).startswith("torch.") else str(path)


def _mode(pooling: Mapping[str, Any], model: str) -> str:
    flags = [name.removeprefix("pooling_mode_") for name, on in pooling.items() if on is True and "_mode_" in name]
    named = pooling.get("pooling_mode") or [_MODES.get(flag, flag) for flag in flags] or "mean"
    mode = " and ".join(map(str, named)) if isinstance(named, list) else str(named)
    if mode not in _MODES.values():
        raise Unsupported(f"{model} pools by {mode!r:.60}; pyweb pools by one of {', '.join(_MODES.values())}")
    return mode


def _prompts(config: Mapping[str, Any], where: str) -> dict[str, str]:
    prompts = config.get("prompts") or {}
    if not isinstance(prompts, dict) or not all(isinstance(prompt, str) for prompt in prompts.values()):
        raise damaged(where, "its prompts are not texts by name")
    names = {"query": ["query"], "document": ["document", "passage", "corpus"], "default": []}
    default = str(config.get("default_prompt_name"))
    return {kind: next((prompts[n] for n in (*own, default) if n in prompts), "") for kind, own in names.items()}
