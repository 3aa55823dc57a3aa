"""Small chat templates of each kind that models use, and a model that has one."""

import json

from helpers import byte_model
from tiny_tokenizers import library

import transformer as tj

HEADED = (
    "{% for m in messages %}<open>{{ m.role }}\n{{ m.content }}<close>\n{% endfor %}"
    "{% if add_generation_prompt %}<open>assistant\n{% endif %}"
)
# Only the latest answer keeps its reasoning.
FORGETFUL = HEADED.replace(
    "{{ m.content }}", "{{ m.content if loop.last or m.role != 'assistant' else m.content.split('|')[-1] }}"
)
# Another name for the assistant, trimmed texts, and the system text inside the first question.
RENAMING = (
    "{{ bos_token }}{% set lead = messages[0].content + '. ' if messages[0].role == 'system' else '' %}"
    "{% for m in messages if m.role != 'system' %}<open>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{{ lead if loop.first else '' }}{{ m.content | trim }}<close>\n{% endfor %}"
    "{% if add_generation_prompt %}<open>model\n{% endif %}"
)
# No header for the answer, spaces around it, and an opening token for each question.
SPACED = (
    "{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content | trim }} {{ eos_token }}"
    "{% else %}{{ bos_token }}[Q] {{ m.content }} [A]{% endif %}{% endfor %}".replace("%} {{", "%}{{ ' ' }}{{")
)
# The system text is written only while a question is the last message.
LATE_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'assistant' %}{{ m.content }}{{ eos_token }}"
    "{% else %}[Q]{{ messages[0].content if loop.last and messages[0].role == 'system' else '' }}{{ m.content }}[A]"
    "{% endif %}{% endfor %}"
)
# The header ends in a space, which a tokenizer would join to the answer's first word.
JOINING = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def with_template(tokenizer, template, ends=("<close>",)):
    backend = library(tokenizer)
    backend.add_special_tokens(["<open>", "<close>"])
    settings = {"chat_template": template, "end_ids": [backend.token_to_id(end) for end in ends]}
    return tj.Tokenizer(backend.to_str(), tokenizer.settings | settings)


def chat_model(template=HEADED, **changes):
    model = byte_model(**{"vocab_size": 259, "max_len": 128, "num_layers": 1} | changes)
    return tj.Model(model.params, model.config, with_template(model.tokenizer, template))


def chat(*texts, system=None):
    """Questions and answers in turn."""
    opening = [] if system is None else [{"role": "system", "content": system}]
    return opening + [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
