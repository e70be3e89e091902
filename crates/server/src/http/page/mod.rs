//! The chat page, which is built into the program and loads nothing from elsewhere.

mod highlight;
pub mod markdown;

use axum::{Router, http::header, routing::get};

/// The route that parses Markdown for the page. Unlike the page's files, it needs the API key.
pub const MARKDOWN_PATH: &str = "/markdown";

const HTML: &str = "text/html; charset=utf-8";
const CSS: &str = "text/css; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";

/// The path, the content type and the text of each file. `main.js` says how the scripts fit together.
const FILES: &[(&str, &str, &str)] = &[
    ("/", HTML, include_str!("index.html")),
    ("/page/base.css", CSS, include_str!("base.css")),
    ("/page/layout.css", CSS, include_str!("layout.css")),
    ("/page/message.css", CSS, include_str!("message.css")),
    ("/page/api.js", SCRIPT, include_str!("api.js")),
    ("/page/attachments.js", SCRIPT, include_str!("attachments.js")),
    ("/page/chats.js", SCRIPT, include_str!("chats.js")),
    ("/page/composer.js", SCRIPT, include_str!("composer.js")),
    ("/page/context.js", SCRIPT, include_str!("context.js")),
    ("/page/current.js", SCRIPT, include_str!("current.js")),
    ("/page/dom.js", SCRIPT, include_str!("dom.js")),
    ("/page/export.js", SCRIPT, include_str!("export.js")),
    ("/page/images.js", SCRIPT, include_str!("images.js")),
    ("/page/key.js", SCRIPT, include_str!("key.js")),
    ("/page/main.js", SCRIPT, include_str!("main.js")),
    ("/page/markdown.js", SCRIPT, include_str!("markdown.js")),
    ("/page/message.js", SCRIPT, include_str!("message.js")),
    ("/page/models.js", SCRIPT, include_str!("models.js")),
    ("/page/patch.js", SCRIPT, include_str!("patch.js")),
    ("/page/reply.js", SCRIPT, include_str!("reply.js")),
    ("/page/scroll.js", SCRIPT, include_str!("scroll.js")),
    ("/page/settings.js", SCRIPT, include_str!("settings.js")),
    ("/page/sidebar.js", SCRIPT, include_str!("sidebar.js")),
    ("/page/storage.js", SCRIPT, include_str!("storage.js")),
    ("/page/transcript.js", SCRIPT, include_str!("transcript.js")),
];

/// The Content Security Policy, as a second defence: the page never parses a model's text as HTML.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

pub fn has(path: &str) -> bool {
    FILES.iter().any(|&(known, ..)| known == path)
}

pub fn routes<State: Clone + Send + Sync + 'static>() -> Router<State> {
    let mut router = Router::new();
    for &(path, kind, text) in FILES {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router = router.route(path, get(async move || (headers, text)));
    }
    router
}
