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


def plus(fused, features_3d, count, sketch, places=None):
    """`merge3d-plus` as docs/methods.md states it. `sketch(width)` is the random projection."""

    def directions(rows):
        projected = rows @ sketch(rows.shape[1]).T
        return [row / np.linalg.norm(row) for row in projected - projected.mean(0)]

    def apart(a, b):
        return float((a - b) @ (a - b))

    total, centre = len(fused), fused.mean(0)
    reach = [np.linalg.norm(row - centre) for row in fused]
    weight, meaning = np.square(reach), directions(fused)
    if places is None:
        geometry, counts = directions(features_3d), 3
    else:
        geometry, counts = 0.6 * places / sorted(map(np.linalg.norm, places))[total // 2], 12
    points = np.hstack([meaning, geometry])

    def middle(members):
        return np.average(points[members], axis=0, weights=weight[members])

    clusters = [[token] for token in range(total)]
    while (length := len(clusters)) > count:
        facts, offers = [(middle(members), weight[members].sum()) for members in clusters], []
        for i in range(0, length, 2):
            (a, wa), others = facts[i], [(j, *facts[j]) for j in range(1, length, 2)]
            offers.append(min((apart(a, b) * wa * wb / (wa + wb), i, j) for j, b, wb in others))
        for _, i, j in sorted(offers)[: min(length - count, max(1, length // 5))]:
            clusters[i], clusters[j] = [], clusters[j] + clusters[i]
        clusters = [members for members in clusters if members]

    def cost(token, members):
        return apart(points[token], middle(members)) - 3 * token / (total - 1)

    def distance(a, b):
        return apart(meaning[a], meaning[b]) + counts * apart(geometry[a], geometry[b])

    kept = sorted(min(members, key=lambda token: cost(token, members)) for members in clusters)
    assignment = [kept.index(min(kept, key=lambda k: distance(t, k))) for t in range(total)]
    rows = []
    for group in range(count):
        members = [token for token in range(total) if assignment[token] == group]
        way = np.average(fused[members], axis=0, weights=weight[members]) - centre
        far = np.average([reach[token] for token in members], weights=weight[members])
        rows.append(centre + way / np.linalg.norm(way) * far * len(members) ** 0.15)
    return kept, assignment, np.array(rows)
