"""OpenAI's API, on FastAPI and uvicorn."""
