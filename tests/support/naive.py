"""The paper's methods, token by token in float64. Nothing here is shared with merge3d."""

import math

import numpy as np


def cosine(a, b):
    return float(a @ b) / max(np.linalg.norm(a) * np.linalg.norm(b), 1e-24)


def top(scores, count):
    return sorted(sorted(range(len(scores)), key=lambda i: (-scores[i], i))[:count])


def merge(fused, kept, merges, targets, similarity):
    """Kept tokens, each token's index among them, and the merged features."""
    kept = sorted(kept)
    joined = {}
    for token in merges if targets else ():
        joined[token] = max(sorted(targets), key=lambda target: similarity(token, target))
    features = []
    for target in kept:
        members = [fused[token] for token, into in joined.items() if into == target]
        features.append(fused[target] + (np.mean(members, axis=0) if members else 0))
    joined |= {token: token for token in kept}
    assignment = [kept.index(joined[i]) if i in joined else -1 for i in range(len(fused))]
    return kept, assignment, np.array(features)


def merge3d(fused, score, key, features_3d, count):
    targets = top(score, count)
    merges = [i for i in range(len(fused)) if i not in targets]
    spatial = {(m, t): cosine(features_3d[m], features_3d[t]) for m in merges for t in targets}
    low, high = min(spatial.values(), default=0), max(spatial.values(), default=0)

    def hybrid(m, t):
        return cosine(key[m], key[t]) * (spatial[m, t] - low) / (high - low + 1e-6)

    return merge(fused, targets, merges, targets, hybrid)


def contextual_count(count):
    return math.floor(count / 6.4 + 1e-9)


def zip_merge(fused, key, dominant, targets):
    kept = dominant + targets
    merges = [i for i in range(len(fused)) if i not in kept]
    return merge(fused, kept, merges, targets, lambda m, t: cosine(key[m], key[t]))


def visionzip(fused, score, key, count):
    contextual = contextual_count(count)
    dominant = top(score, count - contextual)
    rest = [i for i in range(len(fused)) if i not in dominant]
    targets = [rest[i * (len(rest) // contextual)] for i in range(contextual)]
    return zip_merge(fused, key, dominant, targets)


def randomzip(fused, key, count, order):
    split = count - contextual_count(count)
    return zip_merge(fused, key, order[:split], order[split:count])
