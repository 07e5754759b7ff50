"""Any causal model of Hugging Face's, unchanged."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samestep import Data, UserError
from samestep.system import earlier_defaults
from samestep.tasks.language.model import LanguageModel, token_losses
from samestep.tasks.language.tokenizers import transformers


class HuggingFaceCausal(LanguageModel):
    """`name` is on the hub, or a folder. Without `pretrained`, only its architecture is taken."""

    def __init__(self, tokenizer: dict[str, Any], context: int, name: str, pretrained: bool = True) -> None:
        super().__init__(tokenizer, context)
        self.name, self.pretrained, library = str(Path(name).expanduser()), pretrained, transformers()
        try:
            config = library.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
            with torch.inference_mode(False):  # `_sees_later_tokens` needs gradients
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
        if 0 < (most := getattr(config, "max_position_embeddings", 0)) < context:
            raise UserError(f"dataset.context={context} is more than {name} can take. Lower it to {most}.")
        self._take_generation_config()
        self.net.register_forward_pre_hook(_suit_experts_to_precision)
        sees_later_tokens, has_more_terms = self._try_out()
        is_stored = earlier_defaults.began_before(2)
        self.has_more_terms = has_more_terms and not is_stored
        if sees_later_tokens and not is_stored:
            raise UserError(
                f"model.name={name} is not causal: it sees the tokens that it is to predict, so its loss would mean "
                'nothing. Name a causal model. One like BERT becomes that with "is_decoder": true in its config.json.'
            )

    def _take_generation_config(self) -> None:
        """`write` and an export stop where the published model does, and at the end token that it is trained on."""
        generation = _generation_config(self.name)
        ends = generation.eos_token_id
        published = [ends] if isinstance(ends, int) else list(ends or [])
        if set(self.stop_tokens) <= set(published):
            self.stop_tokens = published
        else:
            self.stop_tokens += published if self.pretrained else []
            generation = _generation_config(self.name, eos_token_id=self.stop_tokens)
        self.net.generation_config = generation

    def _try_out(self) -> tuple[bool, bool]:
        """Whether it sees later tokens, and whether its loss has more terms. No config tells that for all families.

        At this first call, transformers also installs the hooks that collect the routers' outputs.
        """
        has_more_terms = False
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
            tokens = torch.arange(4, 4 + min(self.context, 8))[None] % self.tokenizer.size
            with suppress(ValueError):  # a model for captions has no loss without a picture
                # One that computes its cross entropy by itself has a mean of no tokens here, which is NaN.
                has_more_terms = bool(self._without_cross_entropy(tokens).loss.abs() > 0)
            return _sees_later_tokens(self.net, tokens), has_more_terms

    def _without_cross_entropy(self, tokens: Tensor) -> Any:
        """The output, whose `loss` is only what the model adds, such as the term that balances its experts."""
        own, self.net.loss_function = self.net.loss_function, _zero
        try:
            return self.net(
                input_ids=tokens.clamp(min=0),
                attention_mask=(tokens >= 0).long(),
                labels=torch.full_like(tokens, -100),
                use_cache=False,
            )
        finally:
            self.net.loss_function = own

    def initialize(self, data: Data) -> None:
        if self.pretrained:
            published = transformers().AutoModelForCausalLM.from_pretrained(
                self.name, trust_remote_code=False
            )
            self.net.load_state_dict(weights := published.state_dict())
            for name, tensor in self.net.named_parameters():
                if not torch.allclose(tensor, weights[name].to(tensor), rtol=0, atol=0, equal_nan=True):
                    raise UserError(
                        f"The config of model.name={self.name} ties {name} to a tensor that has other weights. Set "
                        '"tie_word_embeddings": false in its config.json.'
                    )

    def forward(self, tokens: Tensor) -> Tensor:
        return self.net(input_ids=tokens, use_cache=False).logits

    def loss(self, batch: Tensor) -> Tensor:
        """The cross entropy stays ours, since that weighs the tokens of all devices alike."""
        if not self.has_more_terms:
            return super().loss(batch)
        tokens_per_row = self.tokens_per_row(batch)
        output = self._without_cross_entropy(batch[:, :-1])
        return token_losses(output.logits, batch)["sum"].mean() / tokens_per_row + output.loss


def _suit_experts_to_precision(net: Any, _: object) -> None:
    """The grouped matrix product, which transformers chooses for experts, has no float64."""
    if net.dtype == torch.float64 and hasattr(net, "set_experts_implementation"):
        net.set_experts_implementation("eager")


def _zero(logits: Tensor, *_: Any, **__: Any) -> Tensor:
    return torch.zeros((), device=logits.device)


def _sees_later_tokens(net: Any, tokens: Tensor) -> bool:
    """Whether the gradient of the earlier predictions reaches the last token."""
    embedded: list[Tensor] = []
    with net.get_input_embeddings().register_forward_hook(lambda _, __, output: embedded.append(output)):
        logits = net(input_ids=tokens, use_cache=False).logits
    if not embedded:
        return False
    (gradient,) = torch.autograd.grad(logits[0, :-1].logsumexp(dim=-1).sum(), embedded[0])
    by_token = gradient.reshape(tokens.shape[1], -1).norm(dim=1)
    return bool(by_token[-1] > 1e-6 * by_token.max())


def _generation_config(name: str, **changes: Any) -> Any:
    """As a model's `from_pretrained` finds it. Its `from_config` reads no generation_config.json."""
    load = partial(transformers().GenerationConfig.from_pretrained, name, **changes)
    try:
        return load()
    except OSError as error:
        if (file := Path(name, "generation_config.json")).exists():
            raise UserError(f"{file} cannot be read. Mend it or delete it.\n{error}") from error
        return load(config_file_name="config.json", _from_model_config=True)
