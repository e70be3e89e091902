//! Cuts the dispatches of a step into submissions of bounded work.
//!
//! Systems reset a GPU whose submission runs for a few seconds. A dispatch that is too large even alone, such as
//! attention deep in a long context, is cut into slices of its grid.

use crate::{
    graph::{Launch, Subgraph},
    step_inputs::StepShape,
};

/// A dispatch, or a part of its grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slice {
    /// The index of the dispatch in its subgraph.
    pub dispatch: usize,
    /// The x and y of its first workgroup in the whole grid.
    pub first: [usize; 2],
    pub groups: [usize; 3],
    pub flops: u64,
}

/// The index and the grid of each dispatch that runs in a step.
pub(crate) fn launches(subgraph: &Subgraph, shape: &StepShape) -> impl Iterator<Item = (usize, Launch)> {
    let all = subgraph.dispatches.iter().map(move |dispatch| (dispatch.launch)(shape));
    all.enumerate().filter(|(_, launch)| !launch.groups.contains(&0))
}

/// The submissions of a step, of which there is at least one. None has more than `max_flops`, unless it is one workgroup
/// for each expert or sequence.
pub(crate) fn submissions(subgraph: &Subgraph, shape: &StepShape, max_flops: u64) -> Vec<Vec<Slice>> {
    let mut all = Vec::new();
    let mut current = Vec::new();
    let mut flops = 0;
    for slice in launches(subgraph, shape).flat_map(|(dispatch, launch)| slices(dispatch, launch, max_flops)) {
        if flops > 0 && flops + slice.flops > max_flops {
            all.push(std::mem::take(&mut current));
            flops = 0;
        }
        flops += slice.flops;
        current.push(slice);
    }
    all.push(current);
    all
}

/// Cuts a grid along y, which stands for rows of weights or for heads. If one y is still too much, it is cut along x too.
fn slices(dispatch: usize, launch: Launch, max_flops: u64) -> impl Iterator<Item = Slice> {
    let [width, height, depth] = launch.groups;
    let group_flops = launch.flops.div_ceil((width * height) as u64);
    let max_groups = max_flops.checked_div(group_flops).map_or(usize::MAX, |count| count.max(1) as usize);
    let slice_width = width.min(max_groups);
    // Slices of equal height fill the GPU better than full ones and a small rest.
    let slice_height = height.div_ceil(height.div_ceil(max_groups / slice_width));
    (0..height).step_by(slice_height).flat_map(move |y| {
        (0..width).step_by(slice_width).map(move |x| {
            let groups = [slice_width.min(width - x), slice_height.min(height - y), depth];
            Slice { dispatch, first: [x, y], groups, flops: group_flops * (groups[0] * groups[1]) as u64 }
        })
    })
}
