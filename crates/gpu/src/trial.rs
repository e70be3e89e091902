//! Tries a driver's optional kernels against the scalar device, because a wrong product would give wrong text in silence.

use tokenmill_core::{
    Affine, Batch, Chain, DType, Device, Limits, Op, Plan, Projection, ReferenceDevice, Result, Rows, Runner, Stage,
    Weight,
};

const TOKENS: usize = 40;
const WIDTH: usize = 1024;

/// Whether a norm and a product come out right, for one token and for a tile of them.
pub(crate) fn passes(device: &dyn Device) -> bool {
    let results = |device: &dyn Device| -> Result<Vec<f32>> {
        let sizes =
            Limits { rows: TOKENS, wanted_rows: TOKENS, context: TOKENS, vocabulary: TOKENS, ..Limits::default() };
        let (mut runner, mut all) =
            (Chain::on(device, &plan()?, Limits { sequences: 1, pages: 1, ..sizes })?, Vec::new());
        for len in [1, TOKENS] {
            let mut batch = Batch::default();
            batch.push(0, &Vec::from_iter(0..len as u32), &[0], len);
            all.extend(runner.step(&batch)?);
        }
        Ok(all)
    };
    let (Ok(found), Ok(expected)) = (results(device), results(&ReferenceDevice::default())) else { return false };
    let tolerance = 0.02 * expected.iter().fold(0.0, |largest, x| x.abs().max(largest));
    found.len() == expected.len()
        && found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() <= tolerance)
}

fn plan() -> Result<Plan> {
    let weight = |rows: usize, pace: f32| {
        let values = (0..rows * WIDTH).flat_map(|index| ((index % 9973) as f32 * pace).powi(2).sin().to_le_bytes());
        Weight::new(DType::F32, rows, WIDTH, Vec::from_iter(values).into())
    };
    let (mut plan, map) = (Plan::default(), Affine { weight: weight(72, 0.7)?.quantized(DType::Q8_0), bias: None });
    let [embedded, input, output] = [WIDTH, WIDTH, 72].map(|width| plan.value(Rows::All, width));
    let ops = [
        Op::Embed { table: weight(TOKENS, 0.3)?, output: embedded },
        Op::Norm { input: embedded, scale: [1.0; WIDTH].into(), epsilon: 1e-5, residual: None, output: input },
        Op::Linear { input, projections: vec![Projection { map, residual: None, output }] },
    ];
    plan.stages.push(Stage { ops: ops.map(|op| ("trial", op)).into(), output });
    Ok(plan)
}
