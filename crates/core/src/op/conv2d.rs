//! The shape of a 2-D convolution, which runs as im2col and a matmul.

/// The shape of a 2-D convolution, for im2col. Each pair is `[time, frequency]`, and an input row is laid out as
/// `[time][frequency][channel]`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Conv2dShape {
    pub size: [usize; 2],
    pub channels: usize,
    pub kernel: [usize; 2],
    pub stride: [usize; 2],
    /// The zero padding on each side.
    pub padding: [usize; 2],
}

impl Conv2dShape {
    /// The size of the output along each axis.
    pub fn output_size(&self) -> [usize; 2] {
        [0, 1].map(|axis| {
            let padded = self.size[axis] + 2 * self.padding[axis];
            (padded + self.stride[axis]).saturating_sub(self.kernel[axis]) / self.stride[axis]
        })
    }

    /// The number of input values under the kernel at one output position.
    pub fn patch_len(&self) -> usize {
        self.channels * self.kernel[0] * self.kernel[1]
    }

    /// Writes one patch per output position. A patch is laid out as `[channel][frequency][time]`, to match PyTorch's
    /// filters.
    pub fn im2col(&self, row: &[f32], patches: &mut [f32]) {
        let taps = self.kernel[0] * self.kernel[1];
        let [_, output_bins] = self.output_size();
        for (index, patch) in patches.chunks_exact_mut(self.patch_len()).enumerate() {
            let first_time = index / output_bins * self.stride[0];
            let first_bin = index % output_bins * self.stride[1];
            for tap in 0..taps {
                // A coordinate in the leading padding wraps around, and so fails the same check as one past the end.
                let time = (first_time + tap % self.kernel[0]).wrapping_sub(self.padding[0]);
                let bin = (first_bin + tap / self.kernel[0]).wrapping_sub(self.padding[1]);
                let targets = patch[tap..].iter_mut().step_by(taps);
                if time < self.size[0] && bin < self.size[1] {
                    let channels = &row[(time * self.size[1] + bin) * self.channels..];
                    for (target, &value) in targets.zip(channels) {
                        *target = value;
                    }
                } else {
                    for target in targets {
                        *target = 0.0;
                    }
                }
            }
        }
    }
}
