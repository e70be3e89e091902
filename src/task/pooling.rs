//! The arithmetic after an encoder: pools the hidden states of a text, and applies the model's head to the result.

use tokenmill_models::{HeadLayer, Pool};

/// Combines the hidden states of a text's tokens, of which there is at least one.
pub fn pool(states: &[&[f32]], pool: Pool) -> Vec<f32> {
    let count = states.len() as f64;
    let sum_over = |divisor: f64| {
        let mut sums = vec![0.0; states[0].len()];
        for state in states {
            for (sum, &value) in sums.iter_mut().zip(*state) {
                *sum += f64::from(value);
            }
        }
        sums.iter().map(|sum| (sum / divisor) as f32).collect()
    };
    match pool {
        Pool::First => states[0].to_vec(),
        Pool::Last => states[states.len() - 1].to_vec(),
        Pool::Mean => sum_over(count),
        Pool::RootMean => sum_over(count.sqrt()),
        Pool::Max => {
            (0..states[0].len()).map(|at| states.iter().map(|state| state[at]).fold(f32::MIN, f32::max)).collect()
        }
    }
}

pub fn apply(layer: &HeadLayer, values: &[f32]) -> Vec<f32> {
    let each = |function: &dyn Fn(f64) -> f64| values.iter().map(|&x| function(x.into()) as f32).collect();
    match layer {
        HeadLayer::Linear { weight, bias } => {
            weight.chunks(values.len()).zip(bias).map(|(row, bias)| dot(row, values) + bias).collect()
        }
        HeadLayer::LayerNorm { weight, bias, epsilon } => {
            let count = values.len() as f32;
            let mean = values.iter().sum::<f32>() / count;
            let deviation = (values.iter().map(|x| (x - mean) * (x - mean)).sum::<f32>() / count + epsilon).sqrt();
            values
                .iter()
                .zip(weight)
                .zip(bias)
                .map(|((x, weight), bias)| (x - mean) / deviation * weight + bias)
                .collect()
        }
        HeadLayer::Tanh => each(&libm::tanh),
        HeadLayer::Gelu => each(&|x| 0.5 * x * (1.0 + libm::erf(x / std::f64::consts::SQRT_2))),
        HeadLayer::Normalize => {
            let length = values.iter().map(|&x| f64::from(x) * f64::from(x)).sum::<f64>().sqrt().max(1e-12);
            each(&|x| x / length)
        }
    }
}

pub fn sigmoid(logit: f32) -> f32 {
    (1.0 / (1.0 + libm::exp(-f64::from(logit)))) as f32
}

/// Sixteen running sums let the compiler use vectors, and fix the order of the additions on every CPU.
fn dot(left: &[f32], right: &[f32]) -> f32 {
    let (left, left_rest) = left.as_chunks::<16>();
    let (right, right_rest) = right.as_chunks::<16>();
    let mut sums = [0.0; 16];
    for (left, right) in left.iter().zip(right) {
        sums = std::array::from_fn(|lane| sums[lane] + left[lane] * right[lane]);
    }
    sums.into_iter().chain(left_rest.iter().zip(right_rest).map(|(left, right)| left * right)).sum()
}
