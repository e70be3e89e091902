//! A self-test that compares a driver's results with the reference device. A driver that miscompiles a matmul would
//! otherwise produce wrong text with no error.

use tokenmill_core::{
    Batch, DType, Device, Limits, LinearWeights, Op, Plan, PlanRunner, Projection, ReferenceDevice, Result, Rows,
    Runner, Stage, Weight, ensure,
};

const TOKENS: usize = 70;
const WIDTH: usize = 1024;
const ROWS: usize = 136;

/// Quantized weights of this size have scales that F16 holds only as subnormals, as K-quants often do.
const SMALL: f32 = 4e-3;

/// Checks a norm and two matmuls with one token, with a few, and with enough for several GEMM tiles.
pub(crate) fn run(device: &dyn Device) -> Result<()> {
    let plan = plan()?;
    let results = |device: &dyn Device| -> Result<Vec<f32>> {
        let limits = Limits {
            rows: TOKENS,
            output_rows: TOKENS,
            sequences: 1,
            context: TOKENS,
            pages: 2,
            vocabulary: TOKENS,
            ..Limits::default()
        };
        let mut runner = PlanRunner::on(device, &plan, limits)?;
        let mut all = Vec::new();
        for len in [1, 3, TOKENS] {
            let mut batch = Batch::default();
            batch.push(0, &Vec::from_iter(0..len as u32), &[0, 1], len);
            all.extend(runner.step(&batch)?);
        }
        Ok(all)
    };
    let found = results(device)?;
    let expected = results(&ReferenceDevice::default())?;
    let tolerance = 0.02 * expected.iter().fold(0.0, |largest, x| x.abs().max(largest));
    ensure!(
        found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() <= tolerance),
        Runtime,
        "the GPU gets a simple product wrong; update its driver, or use --device cpu"
    );
    Ok(())
}

fn plan() -> Result<Plan> {
    let weight = |rows: usize, frequency: f32, amplitude: f32| {
        // Multiples of 2⁻¹⁰ are exact in F16.
        let value =
            |index: usize| amplitude * (((index % 9973) as f32 * frequency).powi(2).sin() * 1024.0).round() / 1024.0;
        let bytes: Vec<u8> = (0..rows * WIDTH).flat_map(|index| value(index).to_le_bytes()).collect();
        Weight::new(DType::F32, rows, WIDTH, bytes.into())
    };
    let mut plan = Plan::default();
    let [embedded, input, small, residual, output] =
        [WIDTH, WIDTH, ROWS, ROWS, ROWS].map(|width| plan.value(Rows::All, width));
    let linear = |weight, residual, output| Op::Linear {
        input,
        projections: vec![Projection { weights: LinearWeights { weight, bias: None }, residual, output }],
    };
    let ops = [
        Op::Embed { table: weight(TOKENS, 0.3, 1.0)?, output: embedded },
        Op::RmsNorm { input: embedded, scale: [1.0; WIDTH].into(), epsilon: 1e-5, residual: None, output: input },
        linear(weight(ROWS, 0.7, SMALL)?.quantized(DType::Q8_0), None, small),
        Op::Scale { input: small, factor: SMALL.recip(), output: residual },
        linear(weight(ROWS, 0.9, 1.0)?.into_f16_if_lossless(), Some(residual), output),
    ];
    plan.stages.push(Stage { ops: ops.map(|op| ("self_test", op)).into(), output });
    Ok(plan)
}
