// What every shader starts with. `feed.rs` writes the batch, in this layout.

struct Span { start: u32, first: u32, rows: u32, firm: u32, slot: u32, pages: u32, windows: u32 }

// A row's `given` is the given row that stands in for it. For a given row, `pages` has its slot.
struct Row { position: u32, pages: u32, windows: u32, given: u32 }

struct Batch {
    // Of all rows, the wanted, the given and the tentative.
    counts: array<u32, 4>,
    // If attention is split, the pages of the longest sequence. Otherwise 0.
    split_pages: u32,
    spans: array<Span, {{ most_spans }}>,
    rows: array<Row, {{ most_rows }}>,
    given: array<Row, {{ most_given }}>,
    wanted: array<u32, {{ most_wanted }}>,
    tentative: array<u32, {{ most_tentative }}>,
    pages: array<u32>,
}

fn sigmoid(x: f32) -> f32 {
    return 1.0 / (1.0 + exp(min(-x, 80.0)));
}

#if activation
fn activate(x: f32) -> f32 {
    #if activation == "Sigmoid"
    return sigmoid(x);
    #elif activation == "Silu"
    return x * sigmoid(x);
    #else
    return x * sigmoid(1.5957691216 * (x + 0.044715 * x * x * x));
    #endif
}
#endif

struct Invocation {
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(local_invocation_index) index: u32,
    #if subgroups
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_size) size: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    #endif
}

// Numbers the threads of a workgroup so that those of a subgroup are neighbours, whatever its size.
fn thread_of(invocation: Invocation) -> u32 {
    #if subgroups
    return invocation.subgroup * invocation.size + invocation.lane;
    #else
    return invocation.index;
    #endif
}

#if pool_shards
// A pool's pages are spread over as many buffers as the adapter's limit on a binding makes necessary.
fn pooled(id: u32, at: u32) -> {{ pool_type }} {
    #for n in range(pool_shards - 1, 0, -1)
    if id >= {{ n * shard_pages }} { return pool{{ n }}[(id - {{ n * shard_pages }}) * {{ page_len }} + at]; }
    #endfor
    return pool0[id * {{ page_len }} + at];
}

#if pool_is_written
fn keep(id: u32, at: u32, item: {{ pool_type }}) {
    #for n in range(pool_shards - 1, 0, -1)
    if id >= {{ n * shard_pages }} { pool{{ n }}[(id - {{ n * shard_pages }}) * {{ page_len }} + at] = item; return; }
    #endfor
    pool0[id * {{ page_len }} + at] = item;
}
#endif
#endif
