//! The prompt of a table: a Jinja template whose variables are the columns.

use std::collections::{BTreeMap, BTreeSet};

use minijinja::{
    AutoEscape, Environment, UndefinedBehavior, Value,
    machinery::{Token, tokenize},
};
use tokenmill::{Error, Result};
use tokenmill_core::{ensure, error};

use super::cell::Cell;

const NAME: &str = "--prompt";

/// The variable through which a column is read if its name is no Jinja name.
const ALL_COLUMNS: &str = "_columns";

/// The most columns that a message lists.
const MAX_LISTED: usize = 40;

pub struct Template {
    environment: Environment<'static>,
    columns: Vec<String>,
    /// The variables that name a column in another letter case, each with the index of that column.
    aliases: Vec<(String, usize)>,
}

impl Template {
    /// Fails unless it uses some of these columns, and no others. `table` is the name of their file.
    pub fn new(source: &str, columns: &[String], table: &str) -> Result<Self> {
        let listed = || {
            let names =
                columns.iter().take(MAX_LISTED).map(|name| format!("{:?}", String::from_iter(name.chars().take(60))));
            Vec::from_iter(names).join(", ") + if columns.len() > MAX_LISTED { " and more" } else { "" }
        };
        let invalid = |cause: minijinja::Error| -> Error {
            error!(
                InvalidInput,
                "--prompt is no valid template ({cause}); write {{{{ NAME }}}} for any of: {}",
                listed()
            )
        };
        let mut environment = Environment::new();
        environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.add_template_owned(NAME, with_quoted_columns(source, columns)).map_err(invalid)?;

        let used = environment.get_template(NAME).map_err(invalid)?.undeclared_variables(false);
        ensure!(
            !used.is_empty(),
            InvalidInput,
            "--prompt uses no column; write {{{{ NAME }}}} for any of: {}",
            listed()
        );
        let is_function = |name: &str| environment.globals().any(|(global, _)| global == name);
        let unknown = used.iter().filter(|&name| name != ALL_COLUMNS && !columns.contains(name) && !is_function(name));
        let alias = |name: &String| match column_in_any_case(name, columns) {
            Some(index) => Ok((name.clone(), index)),
            None => Err(error!(
                InvalidInput,
                "--prompt uses {name:?}, and {table} has no such column; it has: {}",
                listed()
            )),
        };
        let aliases = BTreeSet::from_iter(unknown).into_iter().map(alias).collect::<Result<_>>()?;
        Ok(Self { environment, columns: columns.to_vec(), aliases })
    }

    /// Refuses what would go wrong in every row. `has_only_text` says that no cell is a number.
    pub fn check(&self, has_only_text: bool) -> Result<()> {
        let source =
            self.environment.get_template(NAME).map(|template| template.source().to_owned()).unwrap_or_default();
        let tokens = tokenize(&source, false, Default::default());
        let tokens = Vec::from_iter(tokens.map_while(|token| Some(token.ok()?.0)));
        let is_column = |name: &str| column_in_any_case(name, &self.columns).is_some();
        for window in tokens.windows(4) {
            match window {
                [_, _, Token::Pipe, Token::Ident(name)] => {
                    let exists = self.environment.render_str(&format!("{{{{ 1 if '{name}' is filter }}}}"), ());
                    ensure!(
                        exists.is_ok_and(|it| it == "1"),
                        InvalidInput,
                        "--prompt uses the filter {name:?}, and Jinja has none of that name"
                    );
                }
                // MiniJinja orders text and numbers by their types, without an error.
                [beside, Token::Ident(name), sign, Token::Int(_) | Token::Float(_)]
                | [Token::Int(_) | Token::Float(_), sign, Token::Ident(name), beside] => {
                    let is_comparison =
                        matches!(sign, Token::Eq | Token::Ne | Token::Gt | Token::Gte | Token::Lt | Token::Lte);
                    ensure!(
                        !(has_only_text && is_comparison && is_column(name))
                            || matches!(beside, Token::Pipe | Token::Dot),
                        InvalidInput,
                        "--prompt compares the text in {name:?} with a number; write `{name} | float`"
                    );
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// The prompt for a row, or why it has none.
    pub fn render(&self, cells: &[Cell]) -> Result<String, String> {
        let present = self.columns.iter().zip(cells).filter_map(|(name, cell)| Some((name.as_str(), value_of(cell)?)));
        let mut variables = BTreeMap::from_iter(present);
        variables.insert(ALL_COLUMNS, Value::from_pairs(variables.clone()));
        variables
            .extend(self.aliases.iter().filter_map(|(name, index)| Some((name.as_str(), value_of(&cells[*index])?))));
        let rendered =
            self.environment.get_template(NAME).and_then(|template| template.render(Value::from_pairs(variables)));
        rendered.map_err(|cause| format!("--prompt cannot be filled in from this row: {cause}"))
    }
}

fn value_of(cell: &Cell) -> Option<Value> {
    match cell {
        Cell::Absent => None,
        Cell::Text(text) => Some(text.as_str().into()),
        Cell::Json(json) => Some(match serde_json::from_str::<Value>(json) {
            Ok(value) if value.is_none() => "".into(),
            Ok(value) if !value.is_number() || value.to_string() == *json => value,
            // A number keeps its spelling, and all its digits.
            _ => json.as_str().into(),
        }),
    }
}

/// The column of this name, or else the only one whose name differs from it just in letter case.
fn column_in_any_case(name: &str, columns: &[String]) -> Option<usize> {
    let lowercase = name.to_lowercase();
    let alike = Vec::from_iter((0..columns.len()).filter(|&index| columns[index].to_lowercase() == lowercase));
    match alike[..] {
        [only] => Some(only),
        _ => alike.into_iter().find(|&index| columns[index] == name),
    }
}

/// Lets `{{ Ticket text }}` stand for the column of that name.
fn with_quoted_columns(source: &str, columns: &[String]) -> String {
    let rewrite = |part: &str| {
        let (inside, after) = part.split_once("}}")?;
        let name = &columns[column_in_any_case(inside.trim(), columns)?];
        let is_jinja_name = name.starts_with(|first: char| !first.is_ascii_digit())
            && name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_')
            && !["true", "false", "none", "not", "self"].contains(&name.to_lowercase().as_str());
        (!is_jinja_name).then(|| format!(" {ALL_COLUMNS}[{}] }}}}{after}", serde_json::Value::from(name.as_str())))
    };
    let parts = source.split("{{").enumerate();
    Vec::from_iter(parts.map(|(index, part)| rewrite(part).filter(|_| index > 0).unwrap_or_else(|| part.into())))
        .join("{{")
}
