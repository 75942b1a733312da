"""What the servers under test are set up with."""

KEY = "open sesame"
ORIGIN = "http://app.test"
NAN_TOKEN = 300
TOOL_TEMPLATE = """{{ bos_token }}
{%- if tools %}<|turn|>tools\n{{ tools | tojson }}{{ eos_token }}{% endif %}
{%- for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>{{ call.function.name }}
{%- for name, value in call.function.arguments.items() %} {{ name }}={{ value }}{% endfor %}</tool_call>
{%- endfor %}{{ eos_token }}{% endfor %}
{%- if add_generation_prompt %}<|turn|>assistant{{ '\\n' }}
{%- if enable_thinking is defined %}<think>{% if not enable_thinking %}</think>{% endif %}{% endif %}{% endif %}"""
FULL_TEMPLATE = """{{ tools | tojson }}
{%- for message in messages %}<|turn|>{{ message.role }} {{ message.tool_call_id }}
{%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- '\\n' + message.content }}
{%- for call in message.tool_calls %}<tool_call>{{ call.id }} {{ call.function | tojson }}</tool_call>{% endfor %}
{{- eos_token }}{% endfor %}{% if add_generation_prompt %}<|turn|>assistant{% endif %}"""
