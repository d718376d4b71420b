"""The routes: a module or folder for each dialect, and the code that they share.

To add a dialect:

1. In a folder under `server/api/`, translate your pydantic body into a `ChatBody` or `CompletionBody`.
2. Write a `ReplyWriter`, with `events` for streams and `whole` for other replies. If errors or framing differ from
   OpenAI's, describe them in a `Dialect` (`server/http/dialect.py`), which middleware uses too.
3. In a function of `routes` and `services`, declare each handler with `routes.add`. Give it the `dialect`, and the
   `reply` and `event` types, from which `/openapi.json` is written.
4. Have the handler call `respond` (`server/api/respond.py`) with `prepare_chat` or `prepare_completion`, and the
   writer's class. It handles the queue, presets, constraints, disconnects and limits.
5. List the function in `_FOR_ANY_KEY` or `_FOR_THE_ADMIN`, in `server/app.py`.
6. Add the module to the dialects' import contract in `pyproject.toml`, its routes to `tests/data/public_surface.txt`,
   and a valid body for each to `tests/fuzz/site.py`.
"""
