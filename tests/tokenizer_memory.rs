//! Tokenizing keeps no memory. The allocator counts every thread, so this test has a process to itself.

use std::{alloc::System, path::Path};

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use tokenmill::{LoadOptions, Tokenizer};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

#[test]
fn distinct_words_leave_nothing_behind() {
    for name in ["gemma3", "qwen3", "llama/model.gguf"] {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/tiny").join(name);
        let tokenizer = Tokenizer::load(path, &LoadOptions::default()).unwrap();
        let encode = |len: usize| drop(tokenizer.encode(&"a".repeat(len)).unwrap());
        // The regex engine keeps what it learns from the first words.
        (1..10).for_each(encode);
        let region = Region::new(ALLOCATOR);
        (10..250).for_each(encode);
        let kept = region.change().bytes_allocated.saturating_sub(region.change().bytes_deallocated);
        assert!(kept < 16 << 10, "{name} keeps {kept} bytes");
    }
}
