"""Every fixed limit on a request and its reply. A test holds docs/reference/limits.md to these."""

MB = 2**20

# A connection.
HEAD_PATIENCE = 10.0  # seconds to send a request's line and headers
IDLE_PATIENCE = 75  # seconds between requests: more than clients keep one, so that none is closed as it is reused

# A body. Its size is a setting.
BODY_PATIENCE = 30.0  # seconds of silence
SLOWEST_UPLOAD = 4096  # bytes a second, on average, once that patience is spent
BODIES_HELD = 8  # times the largest body, for all open requests together
JSON_DEPTH = 200  # the parser's own
JSON_VALUES = 2**22  # each costs a Python object, which is many times its JSON
FIELDS = 1024
SMALL = MB  # a body or a reply up to this size is never refused for the sake of the others

# Its fields.
COPIES = 128
CHOICES = 2048
ALTERNATIVES = 100
MESSAGES = 2**16
TOOLS = 2048
STRINGS = 200_000  # in a list
LISTED_CHARACTERS = 200_000  # in all stop strings, and in all banned strings
STOPS = 2**14
TOKEN_IDS = 2**19  # twice the largest vocabularies
BIASES = 2**16
BREAKERS = 256
BREAKER_LENGTH = 128
GRAMMAR_LENGTH = 500_000
BUDGET_MESSAGE_LENGTH = 8192
EMBEDDING_INPUTS = 2048
CHAT_BRACKETS = 2**21  # characters of a chat that could open or close a control token; each is marked
TEXT_LENGTH = 2**23  # to embed or to encode, where no context bounds it

# Products of its fields.
PROMPT_TOKENS = 2**22  # of all its prompts
COPIED_ITEMS = 2**25  # the engine goes through the prompt and the lists once for each choice
PROMPT_LOGPROBS = 2**21  # of one prompt, which arrive as one event

# Rendering its chat template, each time.
TEMPLATE_SECONDS = 5.0  # of CPU time
TEMPLATE_GRACE = 10.0  # further seconds by the clock
TEMPLATE_ATTEMPTS_SECONDS = 30.0  # by the clock, after which no other form of a conversation is tried
TEMPLATE_MEMORY = 512 * MB
TEMPLATE_TEXT = 16 * MB  # beyond four times what the template was given

# Compiling a constraint, and following it.
GRAMMAR_SECONDS = 3.0  # of CPU time
GRAMMAR_PATIENCE = 30.0  # seconds by the clock, after which its process counts as lost
GRAMMAR_MEMORY = 256 * MB
GRAMMARS_AT_ONCE = 4
FORCED_TEXT = 2**16  # bytes on end that have no alternative

# The reply.
SEND_PATIENCE = 30.0  # seconds
STREAM_BACKLOG = 64 * MB
WHOLE_REPLY = 256 * MB
REPLIES_HELD = 1024 * MB  # for all open requests together


LOADING_PATIENCE = 120.0
"""The least seconds of silence that count as a stall during a load. Importing torch holds up every thread."""
