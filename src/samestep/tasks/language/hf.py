"""Any causal model of Hugging Face's, unchanged."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samestep import Data, UserError
from samestep.tasks.language.model import LanguageModel
from samestep.tasks.language.tokenizers import transformers


class HuggingFaceCausal(LanguageModel):
    """`name` is on the hub, or a folder. Without `pretrained`, only its architecture is taken."""

    def __init__(self, tokenizer: dict[str, Any], context: int, name: str, pretrained: bool = True) -> None:
        super().__init__(tokenizer, context)
        self.name, self.pretrained, library = str(Path(name).expanduser()), pretrained, transformers()
        try:
            config = library.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
            self.net = library.AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            raise UserError(
                f"model.name={name} is no causal model on the hub or in a folder.\n{error}"
            ) from error
        config = config.get_text_config()
        if self.tokenizer.size > config.vocab_size:
            raise UserError(
                f"The tokenizer has {self.tokenizer.size} tokens, and {name} knows {config.vocab_size}. Set "
                f"dataset.tokenizer={name}."
            )
        if context > (most := getattr(config, "max_position_embeddings", context)):
            raise UserError(f"dataset.context={context} is more than {name} can take. Lower it to {most}.")

    def initialize(self, data: Data) -> None:
        if self.pretrained:
            published = transformers().AutoModelForCausalLM.from_pretrained(
                self.name, trust_remote_code=False
            )
            self.net.load_state_dict(published.state_dict())

    def forward(self, tokens: Tensor) -> Tensor:
        return self.net(input_ids=tokens, use_cache=False).logits
