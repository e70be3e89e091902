//! Decides where each input of each call comes from, and checks that the shapes meet.

use tokenmill_core::{Result, ensure, error};

use super::{FUNCTIONS, Feeding, Layout, Place, Stage};
use crate::program::Port;

#[derive(Clone, Copy)]
pub(crate) enum Input {
    Tokens,
    Positions,
    FirstPosition,
    /// With the number of its columns.
    CausalMask(usize),
    /// With the number of its rows.
    UpdateMask(usize),
    /// An output of an earlier stage, by its number among all those of the pass.
    Earlier(usize),
    /// The `output_hidden_states` of the stage before, which for the head may be in any pass.
    Last,
}

impl Layout<'_> {
    /// The stages of one of [`FUNCTIONS`], for so many tokens.
    pub(super) fn pass(&self, index: usize, tokens: usize, context: usize) -> Result<Vec<Stage>> {
        let (mut stages, mut earlier) = (Vec::new(), Vec::new());
        let chunks = self.chunks[index].iter().enumerate().map(|(chunk, &place)| (Some(chunk), place));
        for (chunk, place) in
            self.embeddings.filter(|_| chunks.len() > 0).map(|place| (None, place)).into_iter().chain(chunks)
        {
            let function = self.function(place);
            let inputs = function
                .inputs
                .iter()
                .map(|port| self.input(place, port, tokens, context, &earlier))
                .collect::<Result<Vec<_>>>()?;
            let is_fed = inputs.iter().any(|input| matches!(input, Input::Tokens | Input::Earlier(_)));
            ensure!(
                is_fed,
                Model,
                "{} takes neither tokens nor hidden states; use a bundle that ANEMLL converted",
                self.path(place).display()
            );
            let name = match chunk {
                None => "embeddings".to_owned(),
                Some(_) if self.head.is_none() => format!("model {}", FUNCTIONS[index]),
                Some(chunk) => format!("chunk {} {}", chunk + 1, FUNCTIONS[index]),
            };
            earlier.extend(&function.outputs);
            stages.push(Stage { place, name, chunk, inputs });
        }
        Ok(stages)
    }

    fn input(&self, place: Place, port: &Port, tokens: usize, context: usize, earlier: &[&Port]) -> Result<Input> {
        let len = |from_end: usize| self.len_of(place, &port.name, from_end);
        let (input, shape) = match port.name.as_str() {
            "input_ids" => (Input::Tokens, vec![Some(1), Some(tokens)]),
            "position_ids" => (Input::Positions, vec![Some(tokens)]),
            "current_pos" => (Input::FirstPosition, vec![Some(1)]),
            "causal_mask" => {
                let fact = format!("has a mask for {} positions", len(0)?);
                super::ensure_agrees(len(0)? >= context, || {
                    self.meta.disagrees("context_length", context, self.path(place), &fact)
                })?;
                (Input::CausalMask(len(0)?), vec![Some(1), Some(1), Some(tokens), None])
            }
            "update_mask" => (Input::UpdateMask(len(1)?), vec![Some(1), Some(1), None, Some(tokens)]),
            name => {
                let is_source = |own: &&Port| own.name == name || own.name.strip_prefix("output_") == Some(name);
                let source = earlier.iter().rposition(is_source).ok_or_else(|| {
                    let needs = format!("`{}` takes `{name}`, which no earlier part gives", self.function(place).name);
                    error!(Model, "{needs}; it is a Core ML model of another kind, or another bundle's part")
                        .in_file(self.path(place))
                })?;
                (Input::Earlier(source), earlier[source].kind.shape.clone())
            }
        };
        self.check_shape(place, port, shape).map(|()| input)
    }

    fn check_shape(&self, place: Place, port: &Port, shape: Vec<Option<usize>>) -> Result<()> {
        let own = &port.kind.shape;
        let fits =
            own.len() == shape.len() && own.iter().zip(&shape).all(|(a, b)| a.is_none() || b.is_none() || a == b);
        let (function, input_embeds) =
            (&self.function(place).name, crate::program::Type { shape, ..port.kind.clone() });
        let path = self.path(place).display();
        ensure!(
            fits,
            Model,
            "{path}: `{function}` takes `{}` as {}, but would get {input_embeds}; use parts of one conversion",
            port.name,
            port.kind
        );
        Ok(())
    }

    pub(super) fn head_stage(&self, passes: &[Vec<Stage>; 4], feeding: Feeding) -> Result<Option<Stage>> {
        let Some(place) = self.head else { return Ok(None) };
        let [port] = &self.function(place).inputs[..] else {
            return Err(error!(
                Model,
                "{} is no head, which takes only `hidden_states`; use a bundle that ANEMLL converted",
                self.path(place).display()
            ));
        };
        let feeds_head = |index: &usize| index.is_multiple_of(2) || feeding.has_last_token;
        for last in (0..4).filter(feeds_head).filter_map(|index| passes[index].last()) {
            let output = self.function(last.place).outputs.iter().find(|output| output.name == "output_hidden_states");
            let output = output.ok_or_else(|| {
                error!(
                    Model,
                    "{} gives no `output_hidden_states`; use a bundle that ANEMLL converted",
                    self.path(last.place).display()
                )
            })?;
            self.check_shape(place, port, output.kind.shape.clone())?;
        }
        Ok(Some(Stage { place, name: "head".to_owned(), chunk: None, inputs: vec![Input::Last] }))
    }
}
