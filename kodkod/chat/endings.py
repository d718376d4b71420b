"""What ends an assistant's turn, as its template shows. A fine-tune's config files often list only its base's EOS."""

import re
from dataclasses import dataclass

from kodkod.chat.controls import Controls
from kodkod.chat.fitting.arrangements import marker
from kodkod.chat.messages import Message
from kodkod.chat.prompt import Writer
from kodkod.chat.renderers import TemplateRefused
from kodkod.chat.template import ChatTemplate
from kodkod.chat.tools.formats import detect_format

_TAG = re.compile(r"\s*(<[^\s<>]{2,40}>)")


@dataclass(frozen=True)
class Endings:
    tokens: tuple[int, ...]  # besides the model's own end tokens
    strings: tuple[str, ...]


def endings(template: ChatTemplate, controls: Controls) -> Endings:
    tokenizer, (answer, thought, name, sequel) = controls.tokenizer, (marker() for _ in range(4))
    asked: Message = {"role": "user", "content": "Hi"}
    answered: Message = {"role": "assistant", "content": answer}
    call = {"id": "a" * 9, "type": "function", "function": {"name": name, "arguments": "{}"}}

    def written(*turns: Message, fitted: bool = True) -> str:
        try:
            if fitted:
                return Writer(template, [], {}, lambda notice: None).write([asked, *turns], False)
            return template.render([asked, *turns], add_generation_prompt=False)
        except TemplateRefused:
            return ""

    tails = [written(answered).partition(answer)[2]]
    if not tails[0].strip():  # GLM's turns end only where the next begins
        calling = {"role": "assistant", "tool_calls": [call]}
        called = written(calling)
        served = written(calling, {"role": "tool", "tool_call_id": call["id"], "content": sequel})
        tails = [_between(written(answered, {"role": "user", "content": sequel}), answer, sequel)]
        tails += [served.removeprefix(called).partition(sequel)[0]] if called and served.startswith(called) else []
    # Some formats close the thoughts, the text and each call of one turn with the token that also follows the last.
    thinking = {**answered, "reasoning_content": thought, "thinking": thought}
    inside = _between(written(thinking, fitted=False), thought, answer)
    inside += _between(written({**answered, "tool_calls": [call]}, fitted=False), answer, name)

    if form := detect_format(template.tool_source or template.source):
        tails += form.ends

    tokens, strings = [], []
    for tail in tails:
        ids = [token for token in tokenizer.encode(tail, add_bos=False) if token in controls.ids]
        tokens += [token for token in ids if tokenizer.added_texts[token].strip() not in inside][:1]
        tag = _TAG.match(tail)
        if tag and tag[1] not in inside and not any(tag[1] in tokenizer.added_texts[token] for token in ids):
            strings.append(tag[1])  # the model spells it, having no token for it
    extra = (token for token in dict.fromkeys(tokens) if token not in tokenizer.eos_ids)
    return Endings(tuple(extra), tuple(dict.fromkeys([*template.stop_strings, *strings])))


def _between(text: str, first: str, last: str) -> str:
    middle, found, _ = text.partition(first)[2].partition(last)
    return middle if found else ""
