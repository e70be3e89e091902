//! Triggers: the texts at which a tool call begins. The grammar and the parser must agree on them, so both get them
//! here.

use super::{Arguments, Marker, MarkerPart, ToolCallFormat};

/// Text that turns a reply into a call.
pub(crate) struct Trigger {
    pub marker: Marker,
    pub next: AfterTrigger,
}

/// What follows a trigger.
pub(crate) enum AfterTrigger {
    /// The rest of a tool's name, which starts with this.
    Name(String),
    /// The arguments of this tool.
    Arguments(String),
    /// The arguments of any tool, and then its name.
    ArgumentsFirst,
}

impl ToolCallFormat {
    /// The triggers within the answer. A tag alone is not one, since ordinary text may mention it: the rest of the
    /// opening marker must follow. If the marker is only the tag, or has no tag, a tool's name must follow.
    pub(crate) fn answer_triggers(&self) -> Vec<Trigger> {
        let syntax = &self.syntax;
        if syntax.tag().is_none_or(|tag| syntax.open.trim_end() == tag) {
            return self.reasoning_triggers();
        }
        let open = Trigger { marker: syntax.open_marker(&syntax.open), next: AfterTrigger::Name(String::new()) };
        [open].into_iter().chain(self.reversed_trigger()).collect()
    }

    /// The triggers within reasoning. Reasoning may quote the form of a call, so these always include a tool's name.
    pub(crate) fn reasoning_triggers(&self) -> Vec<Trigger> {
        let syntax = &self.syntax;
        let open = syntax.open_marker(&syntax.open);
        let names = Vec::from_iter(self.tools.iter().map(|(_, tool)| tool.name()));
        let mut triggers = Vec::new();
        for &name in &names {
            let marker = open.clone().then(&[MarkerPart::Text(name.into())]);
            match &syntax.arguments {
                // Other JSON may start with the same name.
                Arguments::Json(lead) if syntax.tag().is_none() => {
                    triggers.push(Trigger {
                        marker: marker.then(Marker::new(lead).pieces()),
                        next: AfterTrigger::Arguments(name.into()),
                    });
                }
                // The trigger of the shorter name comes first.
                _ if names.iter().any(|&other| other != name && name.starts_with(other)) => {}
                _ => triggers.push(Trigger { marker, next: AfterTrigger::Name(name.into()) }),
            }
        }
        triggers.extend(self.reversed_trigger());
        triggers
    }

    fn reversed_trigger(&self) -> Option<Trigger> {
        let reversed = self.syntax.reversed()?;
        Some(Trigger { marker: self.syntax.open_marker(&reversed.open), next: AfterTrigger::ArgumentsFirst })
    }
}
