"""Operations on groupings of rows, and a search for clusters of near duplicates in O(N log N) time.

A grouping is an integer array [N] in which the rows of one group have the same ID. SciPy and scikit-learn are imported
inside the functions, because they are slow to import and serving does not need them.
"""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

#: The points of a tight cluster are closer to each other than to any other point by this factor.
MIN_SEPARATION_RATIO = 3.0
MAX_CLUSTER_SIZE = 50
#: The size of a cluster is also limited to `N / MIN_CLUSTER_COUNT`.
MIN_CLUSTER_COUNT = 10
#: The lower bound of a distance that is used as a divisor.
MIN_DISTANCE = 0.01
#: All points are searched only if this fraction of a sample of `SAMPLE_SIZE` points is clustered.
MIN_CLUSTERED_FRACTION = 0.2
SAMPLE_SIZE = 300
#: Clusters above `MAX_CLUSTER_SIZE` are searched for in a subsample with this stride.
SUBSAMPLE_STRIDE = 4
#: The number of random projection trees, and the maximum number of points in a leaf.
TREE_COUNT = 4
LEAF_SIZE = 1024
#: The mean cluster sizes at which a dendrogram is cut.
CLUSTER_SIZES = (4, 5, 6, 8, 10, 12, 15, 18, 22, 27, 33, 40)
#: Independent points stay below `SUFFICIENT_PURITY`, and their purity falls as the clusters grow. So a purity above
#: `MIN_PURITY` also suffices if it exceeds that of the smallest clusters by `MIN_PURITY_GAIN`.
SUFFICIENT_PURITY = 0.8
MIN_PURITY = 0.6
MIN_PURITY_GAIN = 0.05
PURITY_TOLERANCE = 0.04
#: Features are rescaled if one's within-cluster standard deviation is this many times the median feature's.
MAX_STD_RATIO = 2.0
RESCALING_ROUND_COUNT = 2
VOTING_ROUND_COUNT = 2
#: A neighbor votes on a point's cluster only within this multiple of the median neighbor distance.
MAX_VOTING_DISTANCE_RATIO = 2.0
#: A cluster is a fragment of another that contains more than this fraction of its points' neighbors.
MIN_FRAGMENT_EDGE_FRACTION = 0.2


def find_first_indices(group_ids: np.ndarray) -> np.ndarray:
    """Return the index [G] of the first row of each group in `group_ids` [N], by ascending ID."""
    _, first_indices = np.unique(group_ids, return_index=True)
    return first_indices


def compute_group_sizes(group_ids: np.ndarray) -> np.ndarray:
    """Return the size [N] of each row's group, for the non-negative `group_ids` [N]."""
    return np.bincount(group_ids)[group_ids]


def find_connected_components(
    node_count: int, source_indices: np.ndarray, target_indices: np.ndarray
) -> np.ndarray:
    """Return the component ID [node_count] of each node of an undirected graph.

    Args:
        node_count: The number of nodes.
        source_indices: One endpoint [E] of each edge.
        target_indices: The other endpoint [E].
    """
    from scipy import sparse

    edge_weights = np.ones(len(source_indices))
    adjacency = sparse.coo_array(
        (edge_weights, (source_indices, target_indices)),
        shape=(node_count, node_count),
    )
    _, component_ids = sparse.csgraph.connected_components(adjacency, directed=False)
    return component_ids


def merge_groupings(*groupings: np.ndarray) -> np.ndarray:
    """Return the finest grouping [N] that keeps together the rows that any of the `groupings` [N] does.

    >>> merge_groupings(np.array([0, 0, 1, 2]), np.array([5, 6, 6, 7])).tolist()
    [0, 0, 0, 1]
    """
    row_count = len(groupings[0])
    row_indices = np.arange(row_count)

    # Each grouping contributes an edge from every row to the first row of its group.
    first_indices = []
    for group_ids in groupings:
        grouped_rows = pd.Series(row_indices).groupby(group_ids)
        first_indices.append(grouped_rows.transform("first").to_numpy())

    source_indices = np.tile(row_indices, len(groupings))
    target_indices = np.concatenate(first_indices)
    return find_connected_components(row_count, source_indices, target_indices)


def find_tight_clusters(points: np.ndarray) -> np.ndarray | None:
    """Find the clusters of `points` [N, F] that are separated from all other points by `MIN_SEPARATION_RATIO`.

    Returns:
        Cluster IDs [N], or None if fewer than `MIN_CLUSTERED_FRACTION` of the points are in such clusters.
    """
    sample_distances = _compute_sample_distances(points)
    if sample_distances is None:
        return None
    is_clustered = _count_cluster_neighbors(sample_distances) > 0
    if is_clustered.mean() < MIN_CLUSTERED_FRACTION:
        return None

    neighbor_count = sample_distances.shape[1]
    distances, neighbor_indices = find_neighbors(points, neighbor_count)
    cluster_neighbor_counts = _count_cluster_neighbors(distances)
    is_edge = np.arange(neighbor_count) < cluster_neighbor_counts[:, None]
    source_indices, _ = is_edge.nonzero()
    return find_connected_components(len(points), source_indices, neighbor_indices[is_edge])


def find_entity_clusters(points: np.ndarray) -> np.ndarray | None:
    """Find the clusters of distinct `points` [N, F] that may be repeated measurements of one entity.

    Unlike tight clusters, these may touch each other.

    Returns:
        Cluster IDs [N], or None if the points have no such structure.
    """
    cluster_ids = _find_unscaled_clusters(points)
    if cluster_ids is None:
        return None

    # A feature that varies within an entity fragments its cluster, until the feature is scaled down.
    for _ in range(RESCALING_ROUND_COUNT):
        cluster_stds = pd.DataFrame(points).groupby(cluster_ids).std()
        feature_stds = cluster_stds.median().fillna(0).to_numpy(points.dtype)
        median_std = max(np.median(feature_stds), MIN_DISTANCE)
        std_ratios = feature_stds / median_std
        if std_ratios.max() < MAX_STD_RATIO:
            break

        points = points / np.maximum(std_ratios, 1)
        rescaled_ids = _find_unscaled_clusters(points)
        if rescaled_ids is None:
            break
        cluster_ids = rescaled_ids
    return cluster_ids


def find_neighbors(points: np.ndarray, neighbor_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Find each point's approximate nearest neighbors, excluding itself.

    Above twice `LEAF_SIZE` points, only the leaves of `TREE_COUNT` random projection trees are searched. That takes
    O(N log N) time, and may miss a neighbor.

    Args:
        points: The points [N, F].
        neighbor_count: The number of neighbors, K.

    Returns:
        The distances [N, K] in ascending order, and the neighbors' indices [N, K].
    """
    shape = (len(points), neighbor_count)
    distances = np.full(shape, np.inf, np.float32)
    neighbor_indices = np.full(shape, -1, np.int32)

    for leaf in _generate_leaves(points, TREE_COUNT):
        leaf_distances, leaf_neighbors = _query_neighbors(points[leaf], None, neighbor_count)
        candidates = np.hstack([neighbor_indices[leaf], leaf[leaf_neighbors]])
        candidate_distances = np.hstack([distances[leaf], leaf_distances])

        # Sorting by index makes a neighbor that several trees find adjacent to its duplicate.
        index_order = candidates.argsort(1)
        candidates = np.take_along_axis(candidates, index_order, 1)
        candidate_distances = np.take_along_axis(candidate_distances, index_order, 1)
        is_duplicate = candidates[:, 1:] == candidates[:, :-1]
        candidate_distances[:, 1:][is_duplicate] = np.inf

        nearest_positions = candidate_distances.argsort(1)[:, :neighbor_count]
        distances[leaf] = np.take_along_axis(candidate_distances, nearest_positions, 1)
        neighbor_indices[leaf] = np.take_along_axis(candidates, nearest_positions, 1)
    return distances, neighbor_indices


def _find_unscaled_clusters(points: np.ndarray) -> np.ndarray | None:
    """Return the cluster IDs [N] of the first method that finds clusters in `points` [N, F], or None."""
    for find_clusters in (_find_ward_clusters, find_tight_clusters):
        cluster_ids = find_clusters(points)
        if cluster_ids is not None:
            return cluster_ids

    order = np.random.default_rng(0).permutation(len(points))
    sample = points[order[::SUBSAMPLE_STRIDE]]
    sample_cluster_ids = _find_ward_clusters(sample)
    if sample_cluster_ids is None:
        return None

    centroids = pd.DataFrame(sample).groupby(sample_cluster_ids).mean()
    _, nearest_centroids = _query_neighbors(centroids.to_numpy(points.dtype), points, 1)
    return nearest_centroids[:, 0]


def _generate_leaves(points: np.ndarray, tree_count: int) -> Iterator[np.ndarray]:
    """Yield the indices into `points` [N, F] of each leaf of `tree_count` random projection trees."""
    all_indices = np.arange(len(points))
    if len(points) <= 2 * LEAF_SIZE:
        yield all_indices
        return

    generator = np.random.default_rng(0)
    pending_nodes: list[np.ndarray] = [all_indices] * tree_count
    while pending_nodes:
        node = pending_nodes.pop()
        if len(node) <= LEAF_SIZE:
            yield node
            continue

        pivot_indices = generator.choice(node, 2, replace=False)
        first_pivot, second_pivot = points[pivot_indices]
        projections = points[node] @ (first_pivot - second_pivot)
        sorted_node = node[projections.argsort()]
        pending_nodes.extend(np.array_split(sorted_node, 2))


def _query_neighbors(
    points: np.ndarray,
    queries: np.ndarray | None,
    neighbor_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return exact distances and indices [Q, neighbor_count]. If `queries` is None, each point queries the others."""
    from sklearn.neighbors import NearestNeighbors

    search = NearestNeighbors(n_neighbors=neighbor_count, algorithm="brute")
    search.fit(points)
    return search.kneighbors(queries)


def _compute_sample_distances(points: np.ndarray) -> np.ndarray | None:
    """Return the distances [S, K] from a sample of `points` to their neighbors, or None if there are too few points."""
    max_cluster_size = min(MAX_CLUSTER_SIZE, len(points) // MIN_CLUSTER_COUNT)
    if max_cluster_size < 2:
        return None

    stride = math.ceil(len(points) / SAMPLE_SIZE)
    distances, _ = _query_neighbors(points, points[::stride], max_cluster_size + 2)
    return distances[:, 1:]  # the nearest point is the query itself


def _count_cluster_neighbors(distances: np.ndarray) -> np.ndarray:
    """Return the count [N] of sorted `distances` [N, K] before their largest jump, or 0 if that jump is too small."""
    ratios = distances[:, 1:] / np.maximum(distances[:, :-1], MIN_DISTANCE)
    is_separated = ratios.max(1) > MIN_SEPARATION_RATIO
    return np.where(is_separated, ratios.argmax(1) + 1, 0)


def _find_ward_clusters(points: np.ndarray) -> np.ndarray | None:
    """Cluster each leaf of one tree by Ward's method, and merge the clusters that a leaf boundary cuts.

    Returns:
        The cluster IDs [N] of `points` [N, F], or None if the first leaf has no clusters.
    """
    from scipy.cluster import hierarchy

    if len(points) <= MAX_CLUSTER_SIZE:
        return None
    leaves = list(_generate_leaves(points, tree_count=1))
    cut_height = _select_cut_height(points[leaves[0]])
    if cut_height is None:
        return None

    cluster_ids = np.zeros(len(points), int)
    cluster_count = 0
    for leaf in leaves:
        dendrogram = hierarchy.linkage(points[leaf], "ward")
        leaf_cluster_ids = hierarchy.fcluster(dendrogram, cut_height, "distance")
        cluster_ids[leaf] = cluster_count + leaf_cluster_ids
        cluster_count += leaf_cluster_ids.max()

    median_size = int(np.median(compute_group_sizes(cluster_ids)))
    neighbor_count = int(np.clip(median_size - 1, 1, MAX_CLUSTER_SIZE))
    distances, neighbor_indices = find_neighbors(points, neighbor_count)

    # A small cluster's remaining neighbors are distant and must not absorb it, so they become self-loops.
    is_near = distances <= MAX_VOTING_DISTANCE_RATIO * np.median(distances)
    self_indices = np.arange(len(points))[:, None]
    neighbor_indices = np.where(is_near, neighbor_indices, self_indices)
    return _merge_fragments(cluster_ids, neighbor_indices)


def _select_cut_height(points: np.ndarray) -> float | None:
    """Return the height at which Ward's dendrogram of `points` [N, F] is purest, or None if chance explains that."""
    from scipy.cluster import hierarchy

    dendrogram = hierarchy.linkage(points, "ward")
    _, neighbor_indices = _query_neighbors(points, None, MAX_CLUSTER_SIZE)

    heights = []
    purities = []
    for cluster_size in CLUSTER_SIZES:
        cluster_count = max(1, len(points) // cluster_size)
        height = dendrogram[-cluster_count, 2]  # column 2 is the merge distance
        cluster_ids = hierarchy.fcluster(dendrogram, height, "distance")
        heights.append(height)
        purities.append(_measure_purity(cluster_ids, neighbor_indices))

    required_purity = max(MIN_PURITY, purities[0] + MIN_PURITY_GAIN)
    required_purity = min(SUFFICIENT_PURITY, required_purity)
    best_purity = max(purities)
    if best_purity < required_purity:
        return None

    # Fragments are merged later, so the finest cut within the tolerance is the best.
    is_near_best = np.array(purities) >= best_purity - PURITY_TOLERANCE
    return float(heights[np.argmax(is_near_best)])


def _measure_purity(cluster_ids: np.ndarray, neighbor_indices: np.ndarray) -> float:
    """Return the mean fraction of a point's first S - 1 `neighbor_indices` [N, K] that are in its cluster.

    S is the size of the point's cluster. A point in a singleton or an oversized cluster counts as 0.
    """
    cluster_sizes = compute_group_sizes(cluster_ids)
    neighbor_ranks = np.arange(neighbor_indices.shape[1])
    is_nearest = neighbor_ranks < cluster_sizes[:, None] - 1
    is_same_cluster = cluster_ids[neighbor_indices] == cluster_ids[:, None]
    match_counts = (is_nearest & is_same_cluster).sum(1)

    max_cluster_size = min(MAX_CLUSTER_SIZE, len(cluster_ids) / MIN_CLUSTER_COUNT)
    is_small = cluster_sizes <= max_cluster_size
    purities = is_small * match_counts / np.maximum(cluster_sizes - 1, 1)
    return float(np.mean(purities))


def _merge_fragments(cluster_ids: np.ndarray, neighbor_indices: np.ndarray) -> np.ndarray:
    """Reassign each point by a vote of its `neighbor_indices` [N, K], and merge clusters with many common edges."""
    from scipy import stats

    for _ in range(VOTING_ROUND_COUNT):
        votes = np.column_stack([cluster_ids, cluster_ids[neighbor_indices]])
        cluster_ids = stats.mode(votes, axis=1).mode

    edges = pd.DataFrame(
        {
            "source": cluster_ids.repeat(neighbor_indices.shape[1]),
            "target": cluster_ids[neighbor_indices.ravel()],
        }
    )
    targets_by_source = edges.groupby("source")["target"]
    edge_fractions = targets_by_source.value_counts(normalize=True).reset_index()
    is_between_clusters = edge_fractions["source"] != edge_fractions["target"]
    is_frequent = edge_fractions["proportion"] > MIN_FRAGMENT_EDGE_FRACTION
    strongest_edges = edge_fractions[is_between_clusters & is_frequent].drop_duplicates("source")

    merged_ids = find_connected_components(
        cluster_ids.max() + 1,
        strongest_edges["source"].to_numpy(),
        strongest_edges["target"].to_numpy(),
    )
    return merged_ids[cluster_ids]
