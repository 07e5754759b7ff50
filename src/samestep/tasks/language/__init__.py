"""Causal language modelling on streamed text. See docs/language.md."""
