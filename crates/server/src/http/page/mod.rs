//! The chat page, which is built into the program and loads nothing from elsewhere.

pub mod markdown;

use axum::{Router, http::header, routing::get};

/// The route that parses Markdown for the page. Unlike the page's files, it needs the API key.
pub const MARKDOWN_PATH: &str = "/markdown";

/// The path, the content type and the text of each file.
const FILES: [(&str, &str, &str); 4] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/chat.css", "text/css; charset=utf-8", include_str!("chat.css")),
    ("/chat.js", "text/javascript; charset=utf-8", include_str!("chat.js")),
    ("/markdown.js", "text/javascript; charset=utf-8", include_str!("markdown.js")),
];

/// The Content Security Policy, as a second defence: the page never parses a model's text as HTML.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

pub fn has(path: &str) -> bool {
    FILES.iter().any(|&(known, ..)| known == path)
}

pub fn routes<State: Clone + Send + Sync + 'static>() -> Router<State> {
    let mut router = Router::new();
    for (path, kind, text) in FILES {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router = router.route(path, get(async move || (headers, text)));
    }
    router
}
