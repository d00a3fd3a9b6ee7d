from PIL import Image


def visuals(doc: dict) -> list:
    """lmms-eval takes a video as its path."""
    return [x if x.endswith(".mp4") else Image.open(x).convert("RGB") for x in doc["files"]]


def score(doc: dict, results: list[str]) -> dict[str, float]:
    return {"accuracy": float(doc["answer"] in results[0].lower())}
