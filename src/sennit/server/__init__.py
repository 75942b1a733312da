"""The OpenAI-compatible API: `api` as plain functions, and `app` over HTTP."""
