// The prelude of every shader. `step_inputs.rs` writes the batch in this layout.

// The consecutive rows of a step that belong to one sequence.
struct Span {
    // The position of the first row in the sequence.
    start: u32,
    // The index of the first row in the batch.
    first: u32,
    rows: u32,
    // The number of rows that are not speculative. They come first.
    committed: u32,
    // The slot of the sequence's recurrent state and cross-attention cache.
    slot: u32,
    // Where its block tables start in `Batch.block_tables`: for full attention, and for sliding windows.
    pages: u32,
    windows: u32,
    // It is 1 if the rows are the tokens of one image.
    is_image: u32,
}

struct Row {
    position: u32,
    // The page that holds the position, for full attention. In `Batch.input_embeds`, this is the slot instead.
    pages: u32,
    // The same for sliding windows.
    windows: u32,
    // The index of the input embedding that replaces the row's token. It is out of range if there is none.
    input_embed: u32,
    // One bit for each LoRA adapter that its sequence uses.
    adapters: array<u32, 2>,
}

struct Batch {
    // The numbers of all rows, output rows, input embeddings and speculative rows.
    counts: array<u32, 4>,
    // The number of pages of the longest sequence if attention is split, or else 0.
    split_pages: u32,
    spans: array<Span, {{ max_spans }}>,
    rows: array<Row, {{ max_rows }}>,
    input_embeds: array<Row, {{ max_input_embeds }}>,
    output_rows: array<u32, {{ max_output_rows }}>,
    speculative_rows: array<u32, {{ max_speculative_rows }}>,
    block_tables: array<u32>,
}

fn sigmoid(x: f32) -> f32 {
    return 1.0 / (1.0 + exp(min(-x, 80.0)));
}

// Adds a dot product to `sum`, term by term. With `dot`, each kernel's compiler could choose another order.
fn dot_in_order(a: vec4<f32>, b: vec4<f32>, sum: f32) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

#if activation
fn gated(x: f32, value: f32) -> f32 {
    #if activation == "Identity"
    return x * value;
    #elif activation == "Relu"
    return select(x, 0.0, x < 0.0) * value;
    #elif activation == "Sigmoid"
    return sigmoid(x) * value;
    #elif activation == "Silu"
    return x * sigmoid(x) * value;
    #elif activation == "SwigluOai"
    // `min` and `clamp` would lose a NaN.
    let gate = select(x, {{ limit }}, x > {{ limit }});
    let clamped = select(value, sign(value) * {{ limit }}, abs(value) > {{ limit }});
    return gate * sigmoid({{ alpha }} * gate) * (clamped + 1.0);
    #else
    // GELU's tanh approximation.
    return x * sigmoid(1.5957691216 * (x + 0.044715 * x * x * x)) * value;
    #endif
}
#endif

// Some drivers' tanh overflows, and `clamp` would lose a NaN.
fn soft_cap(x: f32, cap: f32) -> f32 {
    let ratio = x / cap;
    return cap * select(tanh(ratio), sign(ratio), abs(ratio) > 15.0);
}

struct Invocation {
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(local_invocation_index) index: u32,
    #if subgroups
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_size) size: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    #endif
}

// Where this dispatch starts in the kernel's grid. It is 0 unless the grid is too much work for one submission.
struct Slice {
    x: u32,
    y: u32,
}

var<immediate> slice: Slice;

// The workgroup's place in the whole grid. A kernel that reports its FLOPs must use this.
fn group_of(invocation: Invocation) -> vec3<u32> {
    return invocation.group + vec3(slice.x, slice.y, 0);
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
fn pool_read(id: u32, at: u32) -> {{ pool_type }} {
    #for n in range(pool_shards - 1, 0, -1)
    if id >= {{ n * shard_pages }} { return pool{{ n }}[(id - {{ n * shard_pages }}) * {{ page_len }} + at]; }
    #endfor
    return pool0[id * {{ page_len }} + at];
}

#if pool_is_written
fn pool_write(id: u32, at: u32, item: {{ pool_type }}) {
    #for n in range(pool_shards - 1, 0, -1)
    if id >= {{ n * shard_pages }} {
        pool{{ n }}[(id - {{ n * shard_pages }}) * {{ page_len }} + at] = item;
        return;
    }
    #endfor
    pool0[id * {{ page_len }} + at] = item;
}
#endif
#endif
