//! Splits a reply's code into keywords, strings and the like, with hl-lite.

use hl_lite::{Kind, Lang};

/// Languages that hl-lite lacks, but whose comments, strings, numbers and commonest keywords TypeScript shares.
const C_FAMILY: [&str; 15] =
    ["c", "h", "cpp", "c++", "cuda", "cs", "c#", "csharp", "java", "kotlin", "scala", "go", "swift", "dart", "php"];

/// The pieces of `code`, which together are all of it. Each has its CSS class, unless it is plain.
pub fn pieces<'code>(language: &str, code: &'code str) -> Vec<(Option<&'static str>, &'code str)> {
    let is_like_c = C_FAMILY.iter().any(|name| name.eq_ignore_ascii_case(language));
    let Some(lexer) = Lang::from_slug(language).or(is_like_c.then_some(Lang::TypeScript)) else {
        return vec![(None, code)];
    };
    hl_lite::highlight(lexer, code).into_iter().map(|span| (class(span.kind), span.text)).collect()
}

fn class(kind: Kind) -> Option<&'static str> {
    let is_plain = matches!(kind, Kind::Plain | Kind::Operator | Kind::Punctuation);
    (!is_plain).then(|| kind.class())
}
