"""What sentence-transformers' files say about how a text becomes a model's input."""

from pathlib import Path
from typing import Any, NoReturn

from tercel.errors import CheckpointError, InvalidArgument
from tercel.files import read_json

_ARCHITECTURES = ["bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"]
_USED = {"max_seq_length", "do_lower_case", "processing_kwargs", "processor_kwargs", "tokenizer_args"}
# These choose the model's output, so the native encoder checks them.
_FOR_THE_MODEL = {"modality_config", "module_output_name", "transformer_task"}
_FOR_THE_MODEL |= {"model_kwargs", "model_args", "config_kwargs", "config_args"}
_HARMLESS = {"unpad_inputs", "backend"}
# A text's result does not depend on how its batch is padded, or on the form of the arrays.
_HARMLESS_PROCESSING = {"padding", "padding_side", "pad_to_multiple_of", "return_tensors", "verbose"}
_TRUNCATIONS = (True, "longest_first")


class SentenceSettings:
    """As in sentence-transformers, the files count only beside a modules.json.

    Of config_sentence_transformers.json, the prompts are read here, `activation_fn` in `scores`, and
    `truncate_dim` by the native encoder. Its other keys change no vector or score.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.model = read_model_settings(folder)
        files = [folder / f"sentence_{name}_config.json" for name in _ARCHITECTURES] * _has_modules(folder)
        self._path, settings = next(
            ((path, each) for path in files if (each := read_json(path))), (folder, {})
        )
        for key, value in settings.items():
            if value is not None and key not in _USED | _FOR_THE_MODEL | _HARMLESS:
                self._refuse(key, value)

        self.lowers = bool(settings.get("do_lower_case"))
        self.tokenizer: dict[str, Any] = {}
        """Overrules tokenizer_config.json."""
        if (length := settings.get("max_seq_length")) is not None:
            self.tokenizer["model_max_length"] = length
        self.tokenizer |= self._object(settings, "tokenizer_args") or self._object(
            settings, "processor_kwargs"
        )
        self.add_special_tokens = True
        processing = self._object(settings, "processing_kwargs")
        for key, value in (self._object(processing, "text") | self._object(processing, "common")).items():
            self._process(key, value)
        self._prompts = {"query": "", "document": ""} | {
            name: str(text or "") for name, text in self._object(self.model, "prompts").items()
        }
        self._default_name = self.model.get("default_prompt_name")
        if self._default_name not in (None, *self._prompts):
            raise CheckpointError(
                f"{folder}: default_prompt_name is {self._default_name!r}, and no prompt has it"
            )
        self.check_pools(self.prompt(None), CheckpointError)

    def prompt(self, name: str | None) -> str:
        """The text that goes before an input. Without a name, it is the model's default."""
        if name is None:
            return self._prompts.get(self._default_name or "", "")
        if not isinstance(name, str) or name not in self._prompts:
            names = ", ".join(self._prompts)
            raise InvalidArgument(f"prompt_name is {name!r:.60}, and this model's prompts are {names}")
        return self._prompts[name]

    def name_for(self, role: str) -> str:
        """That of the prompt for a `query` or a `document`, which some models call a passage."""
        names = ["query"] if role == "query" else ["document", "passage", "corpus"]
        return next((name for name in names if self._prompts.get(name)), role)

    def check_pools(self, prompt: str, refusal: type[Exception] = InvalidArgument) -> None:
        stages = self._folder.glob("[0-9]*/config.json") if prompt else []
        if any(read_json(stage).get("include_prompt") is False for stage in stages):
            raise refusal(
                f"include_prompt is false in {self._folder}: Tercel cannot leave a prompt out of the pooling"
            )

    def _process(self, key: str, value: Any) -> None:
        if value is None or key in _HARMLESS_PROCESSING or (key == "truncation" and value in _TRUNCATIONS):
            return
        if key == "max_length":
            self.tokenizer["model_max_length"] = value
        elif key == "split_special_tokens":
            self.tokenizer[key] = value
        elif key == "add_special_tokens":
            self.add_special_tokens = bool(value)
        else:
            self._refuse(f"{key} in processing_kwargs", value)

    def _object(self, settings: dict[str, Any], key: str) -> dict[str, Any]:
        if not isinstance(value := settings.get(key) or {}, dict):
            raise CheckpointError(f"{self._folder}: {key} is {value!r:.60}, expected an object")
        return value

    def _refuse(self, key: str, value: Any) -> NoReturn:
        raise CheckpointError(f"{self._path}: {key} is {value!r:.60}, which Tercel cannot honour")


def read_model_settings(folder: Path) -> dict[str, Any]:
    return read_json(folder / "config_sentence_transformers.json") if _has_modules(folder) else {}


def _has_modules(folder: Path) -> bool:
    return (folder / "modules.json").exists()
