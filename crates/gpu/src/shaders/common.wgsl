// The prelude of every shader. `step_inputs.rs` writes the batch in this layout.
//
// The shaders name some things differently from the Rust code: `wanted` rows are output rows, `given` rows are input
// embeddings, `tentative` rows are speculative, and `firm` rows are committed.

struct Span { start: u32, first: u32, rows: u32, firm: u32, slot: u32, pages: u32, windows: u32 }

// `given` is the index of the input embedding that replaces the row's token. In `Batch.given`, `pages` holds the slot.
struct Row { position: u32, pages: u32, windows: u32, given: u32 }

struct Batch {
    // The numbers of all rows, output rows, input embeddings and speculative rows.
    counts: array<u32, 4>,
    // The number of pages of the longest sequence if attention is split, or else 0.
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

// Numbers the threads of a workgroup so that those of one subgroup are consecutive, whatever its size.
fn thread_of(invocation: Invocation) -> u32 {
    #if subgroups
    return invocation.subgroup * invocation.size + invocation.lane;
    #else
    return invocation.index;
    #endif
}

#if pool_shards
// Reads from page or slot `id`. A pool is sharded over several buffers if it is larger than one binding may be.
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
