//! Inserts calls of the [`checks`] into a template's source.
//!
//! A recursive descent parser finds where each operation starts and ends, and builds no tree. `{{ a * b }}` becomes
//! about `{{ sized(a * b)[0] }}`. MiniJinja still evaluates every operator and trims all whitespace, and no line break
//! is added or removed, so the output and the line numbers of errors stay the same.

use super::{
    checks,
    lexer::{Tag, TagKind, TokenKind},
};

/// The deepest nesting of expressions. MiniJinja's parser allows no more.
const MAX_DEPTH: usize = 150;

/// The source is not Jinja as this parser knows it, so it must not run.
pub(super) struct SyntaxError;

type Parsed<T = ()> = Result<T, SyntaxError>;

pub(super) fn with_checks(source: &str, tags: &[Tag]) -> Parsed<String> {
    let mut result = String::new();
    let mut copied = 0;
    let mut open_set_blocks = Vec::new();
    for tag in tags {
        if tag.text_bytes > 0 {
            // The new statement must trim the text as the tag did, and `{{` keeps the indentation before it.
            let control = if tag.kind == TagKind::Output && tag.control.is_empty() { "+" } else { tag.control };
            result += &source[copied..tag.start];
            result += &format!("{{%{control} if {}({}) %}}{{% endif %}}", checks::WROTE, tag.text_bytes);
            copied = tag.start;
        }
        let mut parser = Parser::new(source, tag)?;
        match tag.kind {
            TagKind::Output => parser.expression()?,
            TagKind::Statement => parser.statement(&mut open_set_blocks)?,
            TagKind::Comment | TagKind::Raw => {}
        }
        if !parser.is_at_end() {
            return Err(SyntaxError);
        }
        for (token, edited) in tag.tokens.iter().zip(&parser.tokens) {
            result.extend([&source[copied..token.span.start], &edited.before, edited.text, &edited.after]);
            copied = token.span.end;
        }
    }
    Ok(result + &source[copied..])
}

/// A token, and the source that is inserted around it.
struct EditedToken<'source> {
    kind: TokenKind,
    before: String,
    text: &'source str,
    after: String,
}

/// Parses and edits one tag.
struct Parser<'source> {
    tokens: Vec<EditedToken<'source>>,
    /// The index of the next token.
    at: usize,
    depth: usize,
    /// `call` and `do` take nothing but a call, so the call that ends such a tag is not wrapped.
    must_end_in_call: bool,
}

/// Reading and editing tokens.
impl<'source> Parser<'source> {
    fn new(source: &'source str, tag: &Tag) -> Parsed<Self> {
        let mut tokens = Vec::new();
        for token in &tag.tokens {
            let text = &source[token.span.clone()];
            // A template that could name a check could replace it.
            if text.starts_with(checks::PREFIX) {
                return Err(SyntaxError);
            }
            tokens.push(EditedToken { kind: token.kind, before: String::new(), text, after: String::new() });
        }
        Ok(Self { tokens, at: 0, depth: 0, must_end_in_call: false })
    }

    fn is_at_end(&self) -> bool {
        self.at == self.tokens.len()
    }

    /// The text of the next token, which is empty at the end of the tag.
    fn peek(&self) -> &'source str {
        self.tokens.get(self.at).map_or("", |token| token.text)
    }

    fn next_is(&self, kind: TokenKind) -> bool {
        self.tokens.get(self.at).is_some_and(|token| token.kind == kind)
    }

    fn accept(&mut self, text: &str) -> bool {
        self.accept_any(&[text])
    }

    fn accept_any(&mut self, texts: &[&str]) -> bool {
        let is_found = texts.contains(&self.peek());
        self.at += usize::from(is_found);
        is_found
    }

    fn accept_kind(&mut self, kind: TokenKind) -> bool {
        let is_found = self.next_is(kind);
        self.at += usize::from(is_found);
        is_found
    }

    fn expect(&mut self, text: &str) -> Parsed {
        if self.accept(text) { Ok(()) } else { Err(SyntaxError) }
    }

    fn name(&mut self) -> Parsed<&'source str> {
        let name = self.peek();
        if self.accept_kind(TokenKind::Name) { Ok(name) } else { Err(SyntaxError) }
    }

    fn dotted_name(&mut self) -> Parsed {
        self.name()?;
        while self.accept(".") {
            self.name()?;
        }
        Ok(())
    }

    /// Inserts source after the last token that was read.
    fn append(&mut self, source: &str) {
        self.tokens[self.at - 1].after += source;
    }

    /// Inserts source around the tokens that were read since `start`, outside all earlier insertions.
    fn surround(&mut self, start: usize, before: &str, after: &str) {
        self.tokens[start].before.insert_str(0, before);
        self.append(after);
    }

    /// Passes the expression that was read since `start` through a check.
    fn wrap(&mut self, start: usize, check: &str) {
        self.surround(start, &format!(" {check}("), ")[0]");
    }

    /// Adds a statement after this one that only makes a call. It takes over this tag's closing delimiter, and with it
    /// the whitespace control.
    fn append_call(&mut self, call: &str) {
        self.append(&format!(" %}}{{% if {call} %}}{{% endif "));
    }

    fn append_time_check(&mut self) {
        self.append_call(&format!("{}(0)", checks::TIMED));
    }
}

/// Statements.
impl Parser<'_> {
    /// `open_set_blocks` holds the assignments to make at each `{% endset %}` that is still to come.
    fn statement(&mut self, open_set_blocks: &mut Vec<Vec<String>>) -> Parsed {
        match self.name()? {
            "if" | "elif" | "autoescape" => self.expression()?,
            "for" => self.for_loop()?,
            "set" => self.set(open_set_blocks)?,
            "endset" => {
                for assignment in open_set_blocks.pop().ok_or(SyntaxError)? {
                    self.append_call(&assignment);
                }
            }
            "with" => {
                while !self.is_at_end() {
                    self.variables()?;
                    self.expect("=")?;
                    self.expression()?;
                    self.accept(",");
                }
            }
            "filter" => self.block_filters()?,
            "macro" => {
                self.name()?;
                self.arguments()?;
            }
            "call" => {
                self.optional_arguments()?;
                self.must_end_in_call = true;
                self.expression()?;
            }
            "do" => {
                self.must_end_in_call = true;
                self.expression()?;
                self.append_time_check();
            }
            "extends" | "include" | "import" | "from" => {
                self.expression()?;
                self.skip_names();
            }
            _ => self.skip_names(),
        }
        Ok(())
    }

    fn skip_names(&mut self) {
        while self.accept_kind(TokenKind::Name) || self.accept(",") {}
    }

    fn for_loop(&mut self) -> Parsed {
        self.variables()?;
        self.expect("in")?;
        let start = self.at;
        self.logic()?;
        self.wrap(start, checks::TIMED);
        if self.accept("if") {
            self.expression()?;
        }
        // A recursive call starts the loop again without evaluating its iterable.
        if self.accept("recursive") {
            self.append_time_check();
        }
        Ok(())
    }

    fn set(&mut self, open_set_blocks: &mut Vec<Vec<String>>) -> Parsed {
        let assignments = self.targets()?;
        if !self.accept("=") {
            open_set_blocks.push(assignments);
            return if self.accept("|") { self.block_filters() } else { Ok(()) };
        }
        let start = self.at;
        self.expression()?;
        if self.peek() == "," {
            while self.accept(",") && !self.is_at_end() {
                self.expression()?;
            }
            self.surround(start, "(", ")");
            self.wrap(start, checks::SIZED);
        }
        for assignment in assignments {
            self.append_call(&assignment);
        }
        Ok(())
    }

    /// Reads the targets of `for` or `with`, which cannot be attributes.
    fn variables(&mut self) -> Parsed {
        if self.targets()?.is_empty() { Ok(()) } else { Err(SyntaxError) }
    }

    /// Reads the targets of an assignment. Each attribute of a namespace among them is replaced by a temporary variable.
    /// Returns the calls that then assign those variables to the attributes.
    fn targets(&mut self) -> Parsed<Vec<String>> {
        let mut assignments = Vec::new();
        loop {
            if self.accept_any(&["(", ")", ","]) {
                continue;
            }
            if self.peek() == "in" || !self.next_is(TokenKind::Name) {
                return Ok(assignments);
            }
            let start = self.at;
            self.dotted_name()?;
            if self.at == start + 1 {
                continue;
            }
            let path: String = self.tokens[start..self.at].iter_mut().map(|it| std::mem::take(&mut it.text)).collect();
            let (namespace, attribute) = path.rsplit_once('.').ok_or(SyntaxError)?;
            let temporary = format!("{}{}", checks::PREFIX, assignments.len());
            assignments.push(format!("{}({namespace}, '{attribute}', {temporary})", checks::ASSIGN));
            self.append(&temporary);
        }
    }

    /// The filters of a `filter` or `set` block. They have no operand to wrap, so here the check is a filter too.
    fn block_filters(&mut self) -> Parsed {
        loop {
            self.dotted_name()?;
            self.optional_arguments()?;
            self.append(&format!("|{}", checks::SIZED));
            if !self.accept("|") {
                return Ok(());
            }
        }
    }
}

/// Expressions, from the lowest precedence to the highest. Levels that need no check are merged.
impl Parser<'_> {
    fn expression(&mut self) -> Parsed {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(SyntaxError);
        }
        self.logic()?;
        while self.accept_any(&["if", "else"]) {
            self.logic()?;
        }
        self.depth -= 1;
        Ok(())
    }

    fn logic(&mut self) -> Parsed {
        loop {
            while self.accept("not") {}
            self.comparison()?;
            if !self.accept_any(&["and", "or"]) {
                return Ok(());
            }
        }
    }

    fn comparison(&mut self) -> Parsed {
        let start = self.at;
        self.sum()?;
        let mut operators = 0;
        loop {
            if self.accept("not") {
                self.expect("in")?;
            } else if !self.accept_any(&["==", "!=", "<", "<=", ">", ">=", "in"]) {
                break;
            }
            let operand = self.at;
            self.sum()?;
            // `a < b < c` cannot be split, so the check between its comparisons goes on `c`.
            if operators > 0 {
                self.wrap(operand, checks::TIMED);
            }
            operators += 1;
        }
        if operators > 0 {
            self.wrap(start, checks::TIMED);
        }
        Ok(())
    }

    fn sum(&mut self) -> Parsed {
        self.chain(&["+", "-"], Self::concatenation)
    }

    fn concatenation(&mut self) -> Parsed {
        self.chain(&["~"], Self::product)
    }

    /// Each check nests the chain one level deeper, and MiniJinja allows 150 levels where Jinja allows about 200
    /// operands. So only every second partial result is checked, and the last.
    fn chain(&mut self, operators: &[&str], operand: fn(&mut Self) -> Parsed) -> Parsed {
        let start = self.at;
        operand(self)?;
        let mut count = 0;
        while self.accept_any(operators) {
            operand(self)?;
            count += 1;
            if count % 2 == 0 || !operators.contains(&self.peek()) {
                self.wrap(start, checks::SIZED);
            }
        }
        Ok(())
    }

    fn product(&mut self) -> Parsed {
        let start = self.at;
        self.power()?;
        loop {
            if self.accept("*") {
                let factor = self.at;
                self.power()?;
                // This prevents constant folding. The compiler could evaluate `'a' * 99999999`, where no check runs.
                self.wrap(factor, checks::TIMED);
                self.wrap(start, checks::SIZED);
            } else if self.accept_any(&["/", "//", "%"]) {
                self.power()?;
            } else {
                return Ok(());
            }
        }
    }

    /// Numbers have a fixed width, so a power needs no check.
    fn power(&mut self) -> Parsed {
        self.filtered()?;
        while self.accept("**") {
            self.filtered()?;
        }
        Ok(())
    }

    /// An operand with its filters and tests.
    fn filtered(&mut self) -> Parsed {
        let start = self.at;
        self.operand()?;
        loop {
            if self.accept("|") {
                self.dotted_name()?;
                self.optional_arguments()?;
                self.wrap(start, checks::SIZED);
            } else if self.accept("is") {
                self.accept("not");
                self.dotted_name()?;
                self.test_arguments()?;
                self.wrap(start, checks::TIMED);
            } else {
                return Ok(());
            }
        }
    }

    /// A test may take one argument without parentheses, as in `is divisibleby 3`.
    fn test_arguments(&mut self) -> Parsed {
        match self.peek() {
            "(" => self.arguments(),
            "" | "and" | "or" | "else" | "is" => Ok(()),
            "+" | "-" | "[" | "{" => self.operand(),
            _ if self.next_is(TokenKind::Sign) => Ok(()),
            _ => self.operand(),
        }
    }

    /// A value with its signs, attributes, subscripts and calls.
    fn operand(&mut self) -> Parsed {
        while self.accept("-") {}
        let start = self.at;
        self.primary()?;
        loop {
            if self.accept(".") {
                if self.accept_kind(TokenKind::Number) {
                    self.wrap(start, checks::TIMED);
                } else {
                    self.name()?;
                }
            } else if self.accept("[") {
                let is_slice = self.subscript()?;
                self.wrap(start, if is_slice { checks::SIZED } else { checks::TIMED });
            } else if self.peek() == "(" {
                let is_range = self.at == start + 1 && self.tokens[start].text == "range";
                self.arguments()?;
                if !(self.must_end_in_call && self.is_at_end()) {
                    self.wrap(start, if is_range { checks::RANGE } else { checks::SIZED });
                }
            } else {
                return Ok(());
            }
        }
    }

    /// Reads what follows `[`, and returns whether it is a slice.
    fn subscript(&mut self) -> Parsed<bool> {
        let mut is_slice = false;
        loop {
            if !matches!(self.peek(), ":" | "]") {
                self.expression()?;
            }
            if !self.accept(":") {
                return self.expect("]").map(|()| is_slice);
            }
            is_slice = true;
        }
    }

    fn primary(&mut self) -> Parsed {
        let start = self.at;
        if self.accept("(") {
            if self.peek() != ")" {
                self.expression()?;
            }
            if !self.accept(",") {
                return self.expect(")");
            }
            self.items(")", Self::expression)?;
        } else if self.accept("[") {
            self.items("]", Self::expression)?;
        } else if self.accept("{") {
            self.items("}", |parser| {
                parser.expression()?;
                parser.expect(":")?;
                parser.expression()
            })?;
        } else {
            return self.scalar();
        }
        self.wrap(start, checks::SIZED);
        Ok(())
    }

    /// A variable, a number, or adjacent strings, which are joined.
    fn scalar(&mut self) -> Parsed {
        // MiniJinja reads `a + not` as naming a variable, which would turn into the operator once it is wrapped.
        if self.peek() == "not" {
            return Err(SyntaxError);
        }
        if self.accept_kind(TokenKind::String) {
            while self.accept_kind(TokenKind::String) {}
        } else if !self.accept_kind(TokenKind::Number) {
            self.name()?;
        }
        Ok(())
    }

    fn optional_arguments(&mut self) -> Parsed {
        if self.peek() == "(" { self.arguments() } else { Ok(()) }
    }

    /// The arguments of a call, or the parameters of a macro.
    fn arguments(&mut self) -> Parsed {
        self.expect("(")?;
        self.items(")", |parser| {
            parser.accept_any(&["*", "**"]);
            parser.expression()?;
            if parser.accept("=") { parser.expression() } else { Ok(()) }
        })
    }

    /// Items with commas between them, and the closing bracket.
    fn items(&mut self, bracket: &str, item: fn(&mut Self) -> Parsed) -> Parsed {
        while !self.accept(bracket) {
            item(self)?;
            if self.peek() != bracket {
                self.expect(",")?;
            }
        }
        Ok(())
    }
}
