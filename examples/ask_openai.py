"""With the plain OpenAI SDK: python ask_openai.py FRAME..."""

import base64
import os
import sys
from pathlib import Path

from openai import OpenAI

client = OpenAI(
    base_url=os.environ.get("MERGE3D_URL", "http://127.0.0.1:8000") + "/v1",
    api_key=os.environ.get("MERGE3D_API_KEY", "none"),
)
encoded = [base64.b64encode(Path(path).read_bytes()).decode() for path in sys.argv[1:]]
frames = [{"type": "image_url", "image_url": {"url": f"data:image/*;base64,{x}"}} for x in encoded]
question = {"type": "text", "text": "What is in this room?"}

stream = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": [*frames, question]}],
    temperature=0,
    max_tokens=32,
    stream=True,
    extra_body={"merge3d": {"retention": 0.3}},
)
for chunk in stream:
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
