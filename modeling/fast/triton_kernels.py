"""Triton kernels for relative attention. Like FlashAttention they work in tiles and never store the score matrix.

A tile of BLOCK queries and BLOCK keys spans 2 * BLOCK - 1 distances, a farther and a nearer half of position keys. A
query needs BLOCK of them, none from the same column of both halves. So the two products fold into one tile, and the
relative shift rotates each of its rows. The backward pass recomputes each tile.

All kernels take the same groups of arguments:
    inputs: content queries, position queries [B, H, Q, D] (biased and scaled), segment steps [B, H, Q], keys,
        values [B, H, K, D], position keys [G, H, R, D]
    masks: key mask [B, K], permutation mask [B, Q, Q], segment ids [B, K], windows [B, Q + 1], dropout seed [1]
    sizes: H, Q, K, R, the distance of the first position key, rows per direction, the largest window
"""

# mypy: ignore-errors
# Triton compiles these functions itself, and reads any annotation as a type of its own.

try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError('attn_implementation="triton" needs the triton package.') from error

CAUSAL, WINDOW, PADDING, PERMUTATION, SEGMENTS, SEES_SELF, DROPOUT = (tl.constexpr(1 << bit) for bit in range(7))


@triton.jit
def _load_rows(base, rows, count, D: tl.constexpr, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)[None, :]
    inside = (rows[:, None] >= 0) & (rows[:, None] < count) & (columns < D)
    return tl.load(base + rows[:, None] * D + columns, mask=inside, other=0.0)


@triton.jit
def _store_rows(base, rows, count, tile, D: tl.constexpr, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)[None, :]
    inside = (rows[:, None] < count) & (columns < D)
    tl.store(base + rows[:, None] * D + columns, tile.to(base.dtype.element_ty), mask=inside)


@triton.jit
def _dot(left, right):
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")


@triton.jit
def _load_queries(inputs, sizes, head, first, D: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    rows, count = first + tl.arange(0, BLOCK), sizes[1]
    content = _load_rows(inputs[0] + head * count * D, rows, count, D, WIDTH)
    position = _load_rows(inputs[1] + head * count * D, rows, count, D, WIDTH)
    return content, position, tl.load(inputs[2] + head * count + rows, mask=rows < count, other=0.0)


@triton.jit
def _load_keys(inputs, sizes, head, first, D: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    rows, count = first + tl.arange(0, BLOCK), sizes[2]
    keys = _load_rows(inputs[3] + head * count * D, rows, count, D, WIDTH)
    return keys, _load_rows(inputs[4] + head * count * D, rows, count, D, WIDTH)


@triton.jit
def _window(sizes, head, first_query, first_key, D: tl.constexpr, BLOCK: tl.constexpr):
    """The offset of this head's position keys, and the rows among them of a tile's farther half."""
    heads, query_len, key_len, distance_len, far, rows_per_direction, _ = sizes
    offset = (head // heads // rows_per_direction * heads + head % heads) * distance_len * D
    farthest = key_len - query_len + first_query + BLOCK - 1 - first_key
    return offset, far - farthest + tl.arange(0, BLOCK)


@triton.jit
def _load_window(
    inputs, sizes, head, first_query, first_key, D: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    offset, rows = _window(sizes, head, first_query, first_key, D, BLOCK)
    farther = _load_rows(inputs[5] + offset, rows, sizes[3], D, WIDTH)
    return farther, _load_rows(inputs[5] + offset, rows + BLOCK, sizes[3], D, WIDTH)


@triton.jit
def _scores(
    queries, keys, window, masks, sizes, head, first_query, first_key, FLAGS: tl.constexpr, BLOCK: tl.constexpr
):
    """A tile of scores, minus infinity where hidden, and where the key is in another segment."""
    content, position, step = queries
    batch, query_len, key_len = head // sizes[0], sizes[1], sizes[2]
    memory_len, steps = key_len - query_len, tl.arange(0, BLOCK)
    down, across, rows, columns = steps[:, None], steps[None, :], first_query + steps, first_key + steps
    is_row, is_column = rows < query_len, columns < key_len
    distances = memory_len + first_query - first_key + down - across

    farther, nearer = _dot(position, tl.trans(window[0])), _dot(position, tl.trans(window[1]))
    folded = tl.where(down + across >= BLOCK - 1, farther, nearer)
    scores = _dot(content, tl.trans(keys)) + tl.gather(folded, (across - down - 1) & (BLOCK - 1), 1)
    in_other = down != across
    if SEGMENTS & FLAGS:
        segments = masks[2] + batch * key_len
        own = tl.load(segments + memory_len + rows, mask=is_row, other=0)
        in_other = own[:, None] != tl.load(segments + columns, mask=is_column, other=0)[None, :]
        scores += tl.where(in_other, step[:, None], 0.0)

    is_key = is_column
    if PADDING & FLAGS:
        is_key = tl.load(masks[0] + batch * key_len + columns, mask=is_column, other=0) != 0
    visible = is_row[:, None] & is_key[None, :]
    if CAUSAL & FLAGS:
        visible &= distances >= 0
    if WINDOW & FLAGS:
        visible &= distances <= tl.load(masks[3] + batch * (query_len + 1) + rows, mask=is_row, other=0)[:, None]
    if PERMUTATION & FLAGS:
        corner = masks[1] + (batch * query_len + first_query) * query_len + first_key - memory_len
        in_segment = is_row[:, None] & (is_column & (columns >= memory_len))[None, :]
        visible &= tl.load(corner + down * query_len + across, mask=in_segment, other=0) == 0
    if SEES_SELF & FLAGS and (PADDING | PERMUTATION) & FLAGS:
        visible |= is_row[:, None] & (distances == 0)
    return tl.where(visible, scores, float("-inf")), in_other


@triton.jit
def _dropped(tile, masks, sizes, head, first_query, first_key, dropout, FLAGS: tl.constexpr, BLOCK: tl.constexpr):
    """Dropout that depends only on the seed and the place, so that the backward pass can draw it again."""
    if DROPOUT & FLAGS:
        # One round of Philox gives four numbers, for four neighbouring keys.
        rows, quads = first_query + tl.arange(0, BLOCK), first_key // 4 + tl.arange(0, BLOCK // 4)
        places = rows.to(tl.int64)[:, None] * sizes[2] + quads[None, :]
        first, second, third, fourth = tl.rand4x(tl.load(masks[4]) + head, places)
        draws = tl.interleave(tl.interleave(first, third), tl.interleave(second, fourth))
        tile = tl.where(draws >= dropout, tile / (1 - dropout), 0.0)
    return tile


@triton.jit
def _key_range(masks, sizes, head, first_query, FLAGS: tl.constexpr, BLOCK: tl.constexpr):
    """The tiles of keys that the window and the causal mask leave to a tile of queries."""
    slot = sizes[2] - sizes[1] + first_query
    start, stop = slot * 0, slot * 0 + sizes[2]
    if WINDOW & FLAGS:
        down = tl.arange(0, BLOCK)
        entries = masks[3] + head // sizes[0] * (sizes[1] + 1) + first_query + down
        windows = tl.load(entries, mask=first_query + down < sizes[1], other=0)
        start = tl.maximum(tl.min(slot + down - windows, 0), 0) // BLOCK * BLOCK
    if CAUSAL & FLAGS:
        stop = tl.minimum(stop, slot + BLOCK)
    return start, stop


@triton.jit
def forward_kernel(
    inputs,
    masks,
    sizes,
    dropout,
    output,
    log_sums,
    FLAGS: tl.constexpr,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    head, first_query = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    queries = _load_queries(inputs, sizes, head, first_query, D, WIDTH, BLOCK)
    highest, total = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    result = tl.zeros([BLOCK, WIDTH], tl.float32)
    start, stop = _key_range(masks, sizes, head, first_query, FLAGS, BLOCK)
    for first_key in range(start, stop, BLOCK):
        keys, values = _load_keys(inputs, sizes, head, first_key, D, WIDTH, BLOCK)
        window = _load_window(inputs, sizes, head, first_query, first_key, D, WIDTH, BLOCK)
        scores, _ = _scores(queries, keys, window, masks, sizes, head, first_query, first_key, FLAGS, BLOCK)
        # The running softmax of Milakov and Gimelshein (2018).
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_highest[:, None]), tl.exp(highest - new_highest)
        total, highest = total * shrink + tl.sum(weights, 1), new_highest
        weights = _dropped(weights, masks, sizes, head, first_query, first_key, dropout, FLAGS, BLOCK)
        result = result * shrink[:, None] + _dot(weights, values)
    total = tl.where(total > 0, total, 1.0)  # A query that sees nothing gets zeros.
    rows, query_len = first_query + tl.arange(0, BLOCK), sizes[1]
    _store_rows(output + head * query_len * D, rows, query_len, result / total[:, None], D, WIDTH)
    tl.store(log_sums + head * query_len + rows, highest + tl.log(total), mask=rows < query_len)


@triton.jit
def _load_upstream(upstream, sizes, head, first, D: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """The output's gradient, the log of each softmax's sum, and each row's sum of output times gradient."""
    rows, count = first + tl.arange(0, BLOCK), sizes[1]
    log_sums = tl.load(upstream[1] + head * count + rows, mask=rows < count, other=0.0)
    products = tl.load(upstream[2] + head * count + rows, mask=rows < count, other=0.0)
    return _load_rows(upstream[0] + head * count * D, rows, count, D, WIDTH), log_sums, products


@triton.jit
def _add_to_window(
    base, tile, sizes, head, first_query, first_key, D: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    offset, rows = _window(sizes, head, first_query, first_key, D, BLOCK)
    rows, columns = rows[:, None], tl.arange(0, WIDTH)[None, :]
    inside = (rows >= 0) & (rows < sizes[3]) & (columns < D)
    tl.atomic_add(base + offset + rows * D + columns, tile, mask=inside, sem="relaxed")


@triton.jit
def query_gradients_kernel(
    inputs,
    masks,
    sizes,
    dropout,
    upstream,
    gradients,
    FLAGS: tl.constexpr,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The gradients of both queries and the segment steps, and this tile's share of the position keys'."""
    head, first_query = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    queries = _load_queries(inputs, sizes, head, first_query, D, WIDTH, BLOCK)
    d_output, log_sums, products = _load_upstream(upstream, sizes, head, first_query, D, WIDTH, BLOCK)
    d_content, d_position = tl.zeros([BLOCK, WIDTH], tl.float32), tl.zeros([BLOCK, WIDTH], tl.float32)
    d_step, d_nearer = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK, WIDTH], tl.float32)
    turn = tl.arange(0, BLOCK)[:, None] + tl.arange(0, BLOCK)[None, :] + 1
    start, stop = _key_range(masks, sizes, head, first_query, FLAGS, BLOCK)
    for first_key in range(start, stop, BLOCK):
        keys, values = _load_keys(inputs, sizes, head, first_key, D, WIDTH, BLOCK)
        window = _load_window(inputs, sizes, head, first_query, first_key, D, WIDTH, BLOCK)
        scores, in_other = _scores(queries, keys, window, masks, sizes, head, first_query, first_key, FLAGS, BLOCK)
        d_weights = _dot(d_output, tl.trans(values))
        d_weights = _dropped(d_weights, masks, sizes, head, first_query, first_key, dropout, FLAGS, BLOCK)
        d_scores = tl.exp(scores - log_sums[:, None]) * (d_weights - products[:, None])
        d_content += _dot(d_scores, keys)
        if SEGMENTS & FLAGS:
            d_step += tl.sum(tl.where(in_other, d_scores, 0.0), 1)
        folded = tl.gather(d_scores.to(keys.dtype), turn & (BLOCK - 1), 1)  # The rotation, undone.
        farther, nearer = tl.where(turn >= BLOCK, folded, 0.0), tl.where(turn >= BLOCK, 0.0, folded)
        d_position += _dot(farther, window[0]) + _dot(nearer, window[1])
        # One tile's nearer half is the next one's farther half, so their gradients go out together.
        d_farther = d_nearer + _dot(tl.trans(farther), queries[1])
        _add_to_window(gradients[5], d_farther, sizes, head, first_query, first_key, D, WIDTH, BLOCK)
        d_nearer = _dot(tl.trans(nearer), queries[1])
    after_last = start + tl.cdiv(stop - start, BLOCK) * BLOCK
    _add_to_window(gradients[5], d_nearer, sizes, head, first_query, after_last, D, WIDTH, BLOCK)
    rows, query_len = first_query + tl.arange(0, BLOCK), sizes[1]
    _store_rows(gradients[0] + head * query_len * D, rows, query_len, d_content, D, WIDTH)
    _store_rows(gradients[1] + head * query_len * D, rows, query_len, d_position, D, WIDTH)
    tl.store(gradients[2] + head * query_len + rows, d_step, mask=rows < query_len)


@triton.jit
def key_gradients_kernel(
    inputs,
    masks,
    sizes,
    dropout,
    upstream,
    gradients,
    FLAGS: tl.constexpr,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The gradients of keys and values."""
    head, first_key = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    keys, values = _load_keys(inputs, sizes, head, first_key, D, WIDTH, BLOCK)
    d_keys, d_values = tl.zeros([BLOCK, WIDTH], tl.float32), tl.zeros([BLOCK, WIDTH], tl.float32)
    position = first_key - (sizes[2] - sizes[1])
    start, stop = position * 0, position * 0 + sizes[1]
    if CAUSAL & FLAGS:
        start = tl.maximum(position, 0) // BLOCK * BLOCK
    if WINDOW & FLAGS:
        stop = tl.minimum(stop, position + BLOCK + sizes[6])
    for first_query in range(start, stop, BLOCK):
        queries = _load_queries(inputs, sizes, head, first_query, D, WIDTH, BLOCK)
        d_output, log_sums, products = _load_upstream(upstream, sizes, head, first_query, D, WIDTH, BLOCK)
        window = _load_window(inputs, sizes, head, first_query, first_key, D, WIDTH, BLOCK)
        scores, _ = _scores(queries, keys, window, masks, sizes, head, first_query, first_key, FLAGS, BLOCK)
        weights = tl.exp(scores - log_sums[:, None])
        kept = _dropped(weights, masks, sizes, head, first_query, first_key, dropout, FLAGS, BLOCK)
        d_values += _dot(tl.trans(kept), d_output)
        d_scores = kept * _dot(d_output, tl.trans(values)) - weights * products[:, None]
        d_keys += _dot(tl.trans(d_scores), queries[0])
    rows, key_len = first_key + tl.arange(0, BLOCK), sizes[2]
    _store_rows(gradients[3] + head * key_len * D, rows, key_len, d_keys, D, WIDTH)
    _store_rows(gradients[4] + head * key_len * D, rows, key_len, d_values, D, WIDTH)
