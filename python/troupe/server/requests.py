"""The bodies that clients send."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

TokenIds = list[Annotated[StrictInt, Field(ge=0, lt=2**31)]]
Texts = str | TokenIds | list[str] | list[TokenIds]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Stop = Annotated[str, Field(max_length=1024)]

# These would change the answer, so each is taken only if it is empty, or has the value here.
UNSUPPORTED = {
    "audio": None,
    "best_of": 1,
    "frequency_penalty": 0,
    "function_call": "none",
    "functions": None,
    "logit_bias": None,
    "modalities": ["text"],
    "presence_penalty": 0,
    "response_format": {"type": "text"},
    "suffix": None,
    "tools": None,
}


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def drop_empty_fields(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        for name, harmless in UNSUPPORTED.items():
            if body.get(name) and body[name] != harmless:
                raise ValueError(f"{name} is not supported")
        if body.get("tool_choice") not in (None, "none", "auto"):
            raise ValueError("tools are not supported")
        return {name: value for name, value in body.items() if value is not None}


class StreamOptions(Body):
    include_usage: bool = False


class Sampling(Body):
    temperature: float = Field(1, ge=0)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)
    repetition_penalty: float = 1
    seed: int | None = None
    n: int = Field(1, ge=1, le=128)
    stop: Stop | Annotated[list[Stop], Field(max_length=64)] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class Completion(Sampling):
    prompt: Texts
    max_tokens: Count = 16
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False


class TextPart(Body):
    type: Literal["text"]
    text: str


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] = ""
    tool_calls: list[Any] = Field([], max_length=0)

    def for_template(self) -> dict[str, str]:
        text = (
            self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        )
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class Chat(Sampling):
    messages: list[ChatMessage] = Field(min_length=1)
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)


class Embeddings(Body):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None


def rows_of(texts: Texts) -> list[Any]:
    """Each is a text or a list of tokens."""
    return [texts] if isinstance(texts, str) or not texts or isinstance(texts[0], int) else list(texts)
