//! Decides where each input of each call comes from, and checks that the shapes match.

use tokenmill_core::{Result, ensure, error};

use super::{BundleParts, FUNCTIONS, FunctionId, INFER, INFER_ROTATE, PrefillPolicy, Stage};
use crate::program::Port;

#[derive(Clone, Copy)]
pub(crate) enum StageInput {
    Tokens,
    Positions,
    FirstPosition,
    /// A causal mask with this many columns.
    CausalMask(usize),
    /// A one-hot mask of the cache positions to write, with this many rows.
    UpdateMask(usize),
    /// An output of an earlier stage, by its index among all the outputs of the pass.
    Earlier(usize),
    /// The `output_hidden_states` of the previous stage. The head uses this, since it can follow any pass.
    Last,
}

impl BundleParts<'_> {
    /// The stages of the pass at `index` in [`FUNCTIONS`], for a call with `tokens` tokens.
    pub(super) fn pass(&self, index: usize, tokens: usize, context: usize) -> Result<Vec<Stage>> {
        let mut stages = Vec::new();
        let mut earlier = Vec::new();
        let chunks = self.chunks[index].iter().enumerate().map(|(chunk, &function_id)| (Some(chunk), function_id));
        let embeddings = self.embeddings.filter(|_| chunks.len() > 0).map(|function_id| (None, function_id));
        for (chunk, function_id) in embeddings.into_iter().chain(chunks) {
            let function = self.function(function_id);
            let inputs = function
                .inputs
                .iter()
                .map(|port| self.input(function_id, port, tokens, context, &earlier))
                .collect::<Result<Vec<_>>>()?;
            let is_fed = inputs.iter().any(|input| matches!(input, StageInput::Tokens | StageInput::Earlier(_)));
            ensure!(
                is_fed,
                Model,
                "{} takes neither tokens nor hidden states; use a bundle that ANEMLL converted",
                self.path(function_id).display()
            );
            let name = match chunk {
                None => "embeddings".to_owned(),
                Some(_) if self.head.is_none() => format!("model {}", FUNCTIONS[index]),
                Some(chunk) => format!("chunk {} {}", chunk + 1, FUNCTIONS[index]),
            };
            earlier.extend(&function.outputs);
            stages.push(Stage { function_id, name, chunk, inputs });
        }
        Ok(stages)
    }

    fn input(
        &self,
        function_id: FunctionId,
        port: &Port,
        tokens: usize,
        context: usize,
        earlier: &[&Port],
    ) -> Result<StageInput> {
        let len = |from_end: usize| self.len_of(function_id, &port.name, from_end);
        let (input, shape) = match port.name.as_str() {
            "input_ids" => (StageInput::Tokens, vec![Some(1), Some(tokens)]),
            "position_ids" => (StageInput::Positions, vec![Some(tokens)]),
            "current_pos" => (StageInput::FirstPosition, vec![Some(1)]),
            "causal_mask" => {
                let fact = format!("has a mask for {} positions", len(0)?);
                super::ensure_agrees(len(0)? >= context, || {
                    self.meta.disagrees("context_length", context, self.path(function_id), &fact)
                })?;
                (StageInput::CausalMask(len(0)?), vec![Some(1), Some(1), Some(tokens), None])
            }
            "update_mask" => (StageInput::UpdateMask(len(1)?), vec![Some(1), Some(1), None, Some(tokens)]),
            name => {
                let is_source = |own: &&Port| own.name == name || own.name.strip_prefix("output_") == Some(name);
                let source = earlier.iter().rposition(is_source).ok_or_else(|| {
                    let needs =
                        format!("`{}` takes `{name}`, which no earlier part gives", self.function(function_id).name);
                    error!(Model, "{needs}; it is a Core ML model of another kind, or another bundle's part")
                        .in_file(self.path(function_id))
                })?;
                (StageInput::Earlier(source), earlier[source].kind.shape.clone())
            }
        };
        self.check_shape(function_id, port, shape).map(|()| input)
    }

    fn check_shape(&self, function_id: FunctionId, port: &Port, shape: Vec<Option<usize>>) -> Result<()> {
        let own = &port.kind.shape;
        let fits =
            own.len() == shape.len() && own.iter().zip(&shape).all(|(a, b)| a.is_none() || b.is_none() || a == b);
        let function = &self.function(function_id).name;
        let actual = crate::program::Type { shape, ..port.kind.clone() };
        let path = self.path(function_id).display();
        ensure!(
            fits,
            Model,
            "{path}: `{function}` takes `{}` as {}, but would get {actual}; use parts of one conversion",
            port.name,
            port.kind
        );
        Ok(())
    }

    pub(super) fn head_stage(&self, passes: &[Vec<Stage>; 4], policy: PrefillPolicy) -> Result<Option<Stage>> {
        let Some(function_id) = self.head else { return Ok(None) };
        let [port] = &self.function(function_id).inputs[..] else {
            return Err(error!(
                Model,
                "{} is no head, which takes only `hidden_states`; use a bundle that ANEMLL converted",
                self.path(function_id).display()
            ));
        };
        let feeds_head = |index: &usize| matches!(*index, INFER | INFER_ROTATE) || policy.has_last_token;
        for last in (0..FUNCTIONS.len()).filter(feeds_head).filter_map(|index| passes[index].last()) {
            let output =
                self.function(last.function_id).outputs.iter().find(|output| output.name == "output_hidden_states");
            let output = output.ok_or_else(|| {
                error!(
                    Model,
                    "{} gives no `output_hidden_states`; use a bundle that ANEMLL converted",
                    self.path(last.function_id).display()
                )
            })?;
            self.check_shape(function_id, port, output.kind.shape.clone())?;
        }
        Ok(Some(Stage { function_id, name: "head".to_owned(), chunk: None, inputs: vec![StageInput::Last] }))
    }
}
