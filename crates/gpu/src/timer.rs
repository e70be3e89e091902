//! Times each dispatch with GPU timestamp queries. That needs a compute pass per dispatch, so it is done only when
//! profiling.

use std::time::Duration;

use tokenmill_core::Result;
use wgpu::{Buffer, BufferUsages, CommandEncoder, ComputePassTimestampWrites, MapMode, QuerySet};

use crate::context::Context;

/// The number of dispatches that one query set times. Each takes two timestamps of 8 bytes.
const SET_LEN: usize = 1024;

pub(crate) struct Timer {
    sets: Vec<QuerySet>,
    resolved: Buffer,
    readback: Buffer,
}

impl Timer {
    pub fn new(context: &Context, dispatches: usize) -> Result<Self> {
        let descriptor =
            wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: 2 * SET_LEN as u32 };
        Ok(Self {
            sets: (0..dispatches.div_ceil(SET_LEN)).map(|_| context.device.create_query_set(&descriptor)).collect(),
            resolved: context.buffer(16 * dispatches, BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC)?,
            readback: context.readable(16 * dispatches)?,
        })
    }

    /// The timestamps of a pass that begins the dispatch with this number, ends it, or does both.
    pub fn writes(&self, number: usize, begins: bool, ends: bool) -> Option<ComputePassTimestampWrites<'_>> {
        let first = 2 * (number % SET_LEN) as u32;
        (begins || ends).then(|| ComputePassTimestampWrites {
            query_set: &self.sets[number / SET_LEN],
            beginning_of_pass_write_index: begins.then_some(first),
            end_of_pass_write_index: ends.then_some(first + 1),
        })
    }

    pub fn resolve(&self, commands: &mut CommandEncoder, dispatches: usize) {
        for (set, first) in self.sets.iter().zip((0..dispatches).step_by(SET_LEN)) {
            commands.resolve_query_set(
                set,
                0..2 * SET_LEN.min(dispatches - first) as u32,
                &self.resolved,
                16 * first as u64,
            );
        }
        commands.copy_buffer_to_buffer(&self.resolved, 0, &self.readback, 0, 16 * dispatches as u64);
    }

    /// The duration of each dispatch of the last run. Entries past its last are meaningless.
    pub fn read(&self, context: &Context) -> Result<Vec<Duration>> {
        let tick = f64::from(context.queue.get_timestamp_period());
        context.map(&self.readback, MapMode::Read);
        context.read(&self.readback, |bytes| {
            let stamps = bytes.chunks_exact(16).map(bytemuck::pod_read_unaligned::<[u64; 2]>);
            stamps.map(|[start, end]| Duration::from_nanos((end.saturating_sub(start) as f64 * tick) as u64)).collect()
        })
    }
}
