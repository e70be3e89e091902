//! Small synthetic plans with the reference device's results, and the comparison of another device with those.

use rand_core::SeedableRng;
use rand_xorshift::XorShiftRng;
use serde_json::json;
use tokenmill::Result;
use tokenmill_core::{
    Batch, DType, Device, Limits, Op, PAGE_SIZE, Plan, PlanRunner, ReferenceDevice, Runner, SeqState,
};
use tokenmill_synthetic::{LIMITS, TestPlan, VOCABULARY, dtypes, hybrid_model, linear_weights, model, tokens, weight};

use super::report::{Finding, Status};

/// The largest error, as a share of the largest result. Rounding inputs to 8 bits stays well under it.
const TOLERANCE: f32 = 0.04;

/// The tokens of a check of matmuls, which fill more than a tile, and of one with attention, which fill three pages.
const MATMUL_ROWS: usize = 80;
const ATTENTION_ROWS: usize = 210;

/// The sizes of the steps in which a check's last tokens are run. The first way gets a GPU's prefill kernels.
const TAIL_AT_ONCE: &[usize] = &[12];
const TAIL_IN_STEPS: &[usize] = &[1, 3, 7, 1];

/// The pages before those tokens. Each split of attention gets two or more, on any device.
const DEEP_PAGES: usize = 130;

/// The types that most models have. A GPU that is slow to compile its shaders may get no further than these.
const COMMON_TYPES: [DType; 5] = [DType::Q4_K, DType::Q6_K, DType::Q8_0, DType::F16, DType::BF16];

pub struct Check {
    name: String,
    pub plan: Plan,
    tokens: Vec<u32>,
    expected: Vec<f32>,
}

/// Every check, those that matter most first.
pub struct Checks(pub Vec<Check>);

impl Checks {
    pub fn new() -> Result<Self> {
        let rng = &mut XorShiftRng::seed_from_u64(1);
        let other_types = dtypes().into_iter().filter(|dtype| !COMMON_TYPES.contains(dtype));
        let mut plans = Vec::from_iter(
            COMMON_TYPES
                .into_iter()
                .chain(other_types)
                .map(|dtype| (dtype.to_string(), matmul(rng, dtype), MATMUL_ROWS)),
        );
        plans.insert(1, ("attention".into(), attention(rng), ATTENTION_ROWS));
        plans.insert(1 + COMMON_TYPES.len(), ("a whole model".into(), model(rng, DType::Q4_K), ATTENTION_ROWS));
        plans.push(("a hybrid model".into(), hybrid_model(rng), ATTENTION_ROWS));

        let mut checks = Vec::new();
        for (name, plan, rows) in plans {
            let tokens = tokens(rng, rows);
            let mut reference = compile(&ReferenceDevice::default(), &plan, rows)?;
            let expected = run(&mut reference, &tokens, TAIL_AT_ONCE)?;
            checks.push(Check { name, plan, tokens, expected });
        }
        Ok(Self(checks))
    }
}

fn matmul(rng: &mut XorShiftRng, dtype: DType) -> Plan {
    let mut builder = TestPlan::default();
    let input = builder.embed(weight(rng, DType::F32, VOCABULARY, 512));
    let output = builder.linear(input, linear_weights(rng, dtype, 72, 512), None);
    builder.end_stage(output)
}

/// Grouped-query attention with heads of the usual size.
fn attention(rng: &mut XorShiftRng) -> Plan {
    let mut builder = TestPlan::default();
    let [input, key, value] = [512, 128, 128].map(|width| builder.embed(weight(rng, DType::F32, VOCABULARY, width)));
    // Large queries give pages different maxima, so that the online softmax has to rescale.
    let query = builder.add(512, |output| Op::Scale { input, factor: 30.0, output });
    let output = builder.attention([query, key, value], 128);
    builder.end_stage(output)
}

fn compile(device: &dyn Device, plan: &Plan, rows: usize) -> Result<PlanRunner> {
    let context = (DEEP_PAGES + 1) * PAGE_SIZE;
    PlanRunner::on(
        device,
        plan,
        Limits { rows, output_rows: rows, speculative_rows: 0, context, window: context, ..LIMITS },
    )
}

/// Runs a prompt, and then the last tokens in steps of these sizes. Returns the output of every row.
///
/// The last tokens stand deep in the context. Their block table names the prompt's first pages over and over.
fn run(runner: &mut PlanRunner, tokens: &[u32], tail_steps: &[usize]) -> Result<Vec<f32>> {
    let mut output = Vec::new();
    let mut step = |start: usize, tokens: &[u32], pages: &[u32]| {
        let mut batch = Batch::default();
        batch.push_with_state(start, tokens, pages, tokens.len(), SeqState { windows: pages, ..SeqState::default() });
        runner.step(&batch).map(|rows| output.extend_from_slice(rows))
    };
    let (prompt, tail) = tokens.split_at(tokens.len() - tail_steps.iter().sum::<usize>());
    step(0, prompt, &[2, 0, 1, 3])?;
    let pages = Vec::from_iter((0..DEEP_PAGES as u32).map(|index| index % 3).chain([4]));
    let mut done = 0;
    for len in tail_steps {
        step(DEEP_PAGES * PAGE_SIZE + done, &tail[done..done + len], &pages)?;
        done += len;
    }
    Ok(output)
}

/// How a device has done in the checks so far.
#[derive(Default)]
pub struct Tally {
    pub count: usize,
    largest_error: f32,
    /// The names of the checks whose results were too far from the reference.
    wrong: Vec<String>,
    /// The names of those whose bits depended on the size of a step.
    pub varying: Vec<String>,
    /// The results of all the checks.
    pub bits: Vec<u32>,
}

impl Tally {
    /// Runs a check with the prefill kernels, and again with its last tokens in steps that reach the decode kernels.
    pub fn check(&mut self, device: &dyn Device, check: &Check) -> Result<()> {
        let rows = check.tokens.len();
        let mut runner = compile(device, &check.plan, rows)?;
        let at_once = run(&mut runner, &check.tokens, TAIL_AT_ONCE)?;
        let in_steps = run(&mut runner, &check.tokens, TAIL_IN_STEPS)?;

        let largest = check.expected.iter().fold(0.0, |largest, x| x.abs().max(largest));
        let pairs = at_once.iter().zip(&check.expected).chain(in_steps.iter().zip(&check.expected));
        // In this order a NaN is the largest.
        let errors = pairs.map(|(found, expected)| ((found - expected) / largest).abs());
        let error = errors.max_by(f32::total_cmp).unwrap_or(f32::NAN);
        if error <= TOLERANCE {
            self.largest_error = self.largest_error.max(error);
        } else {
            self.wrong.push(check.name.clone());
        }
        if at_once != in_steps {
            self.varying.push(check.name.clone());
        }
        self.bits.extend(at_once.iter().map(|x| x.to_bits()));
        self.count += 1;
        Ok(())
    }

    /// The row of the report, for a device that has `possible` checks.
    pub fn finding(&self, area: &'static str, subject: &str, possible: usize) -> Finding {
        let Self { count, largest_error, wrong, varying, .. } = self;
        let checks = if *count < possible {
            format!("{count} of {possible} checks (all that there was time for)")
        } else {
            format!("{count} checks")
        };
        let finding = if wrong.is_empty() {
            let bits = if varying.is_empty() { "the same bits in any batch" } else { "not batch-invariant" };
            let text = format!("{checks} within {:.1}% of the reference; {bits}", 100.0 * largest_error);
            Finding::new(area, subject, Status::Ok, text)
        } else {
            Finding::new(area, subject, Status::Wrong, format!("wrong results for {}, in {checks}", wrong.join(", ")))
        };
        finding.with(json!({
            "checks": count,
            "possible_checks": possible,
            "wrong_checks": wrong,
            "largest_error": largest_error,
            "batch_invariant": varying.is_empty(),
        }))
    }
}

#[cfg(test)]
mod tests {
    use tokenmill_core::Weight;

    use super::*;

    #[test]
    fn a_device_that_gets_one_type_wrong_is_found_out() {
        let rng = &mut XorShiftRng::seed_from_u64(2);
        let checks = [DType::Q4_K, DType::Q8_0].map(|dtype| {
            let (plan, tokens) = (matmul(rng, dtype), tokens(rng, 13));
            let expected =
                run(&mut compile(&ReferenceDevice::default(), &plan, 13).unwrap(), &tokens, TAIL_AT_ONCE).unwrap();
            Check { name: dtype.to_string(), plan, tokens, expected }
        });
        let finding = |fault: fn(&Op, &Weight, &mut [f32])| {
            let mut tally = Tally::default();
            for check in &checks {
                tally.check(&ReferenceDevice { round_input: Some(fault) }, check).unwrap();
            }
            tally.finding("cpu", "faulty", 2)
        };
        assert_eq!(finding(|_, _, _| ()).status, Status::Ok);
        let drops_a_block =
            finding(|_, weight, input| input[..32 * usize::from(weight.dtype() == DType::Q8_0)].fill(0.0));
        assert_eq!(
            (drops_a_block.status, &*drops_a_block.text),
            (Status::Wrong, "wrong results for Q8_0, in 2 checks")
        );
        assert_eq!(finding(|_, _, input| input[0] = f32::NAN).status, Status::Wrong);
    }
}
