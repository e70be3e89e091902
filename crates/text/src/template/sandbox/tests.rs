use minijinja::{ErrorKind, context};

use super::{
    lexer::{MAX_TAG_TOKENS, MAX_TOKENS},
    *,
};
use crate::template::abort::Abort;

/// For the tests of every limit but time.
const NEVER: Duration = Duration::from_secs(3600);

fn render(source: &str, variables: Value, time_limit: Duration) -> Result<String, Error> {
    CompiledTemplate::new(source)?.render(variables, time_limit)
}

fn rendered(source: &str) -> String {
    render(source, context!(), NEVER).unwrap()
}

#[track_caller]
fn assert_stopped(source: &str, reason: &str) {
    let found = render(source, context!(), NEVER).map(|text| text.len()).map_err(|cause| cause.to_string());
    assert!(found.as_ref().is_err_and(|cause| cause.contains(reason)), "{source:.200}: {found:?}");
}

/// Sets `n.x` to `step` so many times.
fn grown(start: &str, step: &str, times: usize) -> String {
    format!("{{% set n = namespace(x={start}) %}}{{% for i in range({times}) %}}{{% set n.x = {step} %}}{{% endfor %}}")
}

#[test]
fn no_operator_or_call_builds_a_huge_value() {
    for expression in [
        "s * 65",
        "[s] * 65",
        "2 in 99999999 * ['a' * 999]",
        "(['a' * 999] * 99999999) | tojson",
        "[[s] * 9] * 9 == [[s] * 9] * 9",
        "{'a': [s] * 40, 'b': [s] * 40}",
        "dict(a=[s] * 40, b=[s] * 40)",
        "s.join(s)",
        "s | join(s)",
        "s | join(d=s)",
        "s.replace('a', s)",
        "s | replace('a', s)",
        "s | replace(new=s, old='')",
        "('{0}' * 99999).format(s)",
        "'{:>99999999999}'.format(1)",
        "'%99999999999d' | format(1)",
        "'%(a)99999999999d' | format(a=1)",
        "('\n' * 99999) | indent(s)",
        "('\n' * 9999999).splitlines()",
        "range(99999) | tojson(indent=s)",
        "range(99999) | tojson(separators=(s, s))",
        "([s] * 9) | pprint",
        "strftime_now('%255Y' * 999999)",
        "s.strip(s)",
        "s | trim(s)",
    ] {
        assert_stopped(&format!("{{% set s = 'a' * 1048576 %}}{{% set y = {expression} %}}"), "64 MiB");
    }
    let twice = "{% set s = ['a' * 1048576] * 40 %}{% set n = namespace() %}{% set n.a = s %}{% set n.a = s %}";
    assert_eq!(rendered(twice), "");
    assert_stopped(&format!("{twice}{{% set n.b = s %}}"), "64 MiB");
    for step in ["n.x ~ n.x", "n.x + n.x", "[n.x, n.x]"] {
        assert_stopped(&grown("'a' * 999", step, 60), "64 MiB");
    }
}

#[test]
fn output_is_bounded_wherever_it_goes() {
    let text = "a".repeat(1 << 20);
    for source in [
        format!("{{% for i in range(999) %}}{text}{{% endfor %}}"),
        format!("{{% set y %}}{{% for i in range(999) %}}{{{{ '{text}' }}}}{{% endfor %}}{{% endset %}}"),
        format!("{{% block b %}}{{% for i in range(999) %}}{text}{{% endfor %}}{{% endblock %}}"),
    ] {
        assert_stopped(&source, "64 MiB");
    }
    assert_eq!(rendered(&format!("{{% for i in range(16) %}}{text}{{% endfor %}}")).len(), 16 << 20);
}

#[test]
fn no_value_is_too_deep_or_holds_itself() {
    assert_eq!(rendered(&(grown("1", "[n.x]", 256) + "{{ n.x }}")).len(), 513);
    assert_stopped(&grown("1", "[n.x]", 257), "256 levels");
    for step in ["n", "[n]", "{'a': n}", "loop", "cycler(n.x)", "n.x | chain({})"] {
        assert_stopped(&grown("{}", step, 9), "inside another value");
    }
    assert_stopped(&grown("1", "namespace(x=n.x)", 300), "256 levels");
    let nested = "{% set a = namespace(x=1) %}{% set a.x = 2 %}{% set b = [namespace(a=a)] %}{{ b[0].a.x }}";
    assert_eq!(rendered(nested), "2");
    assert_stopped(&format!("{nested}{{% set a.x = 3 %}}"), "changes a namespace");
    assert_eq!(rendered(&(grown("[1, 2]", "(n.x[:] + []) * 1", 9999) + "{{ n.x }}")), "[1, 2]");
}

#[test]
fn tojson_takes_128_levels() {
    let written = |depth| grown("1", "[n.x]", depth) + "{{ n.x | tojson }}";
    assert_eq!(rendered(&written(128)).len(), 257);
    assert_stopped(&written(129), "128 levels");
}

#[test]
fn an_indent_of_more_than_256_counts_as_that() {
    for (filter, option) in [("'a\nb' | indent", "width"), ("[1] | tojson", "indent")] {
        let spaces = |width| rendered(&format!("{{{{ {filter}({option}={width}) }}}}")).matches(' ').count();
        assert_eq!([255, 256, 257].map(spaces), [255, 256, 256], "{filter}");
    }
}

#[test]
fn the_longest_chain_of_each_kind_compiles() {
    for (start, link, end, links) in [
        ("{{ ", "-", "a }}", MAX_TAG_TOKENS),
        ("{{ ", "not ", "a }}", MAX_TAG_TOKENS),
        ("{{ a", "|e", " }}", MAX_TAG_TOKENS / 2),
        ("{{ a", "()", " }}", MAX_TAG_TOKENS / 2),
        ("{{ a", " if a", " }}", MAX_TAG_TOKENS / 2),
        ("{% set ", "(", " %}", MAX_TAG_TOKENS),
        ("{% if a %}", "{% elif a %}", "{% endif %}", MAX_TOKENS / 4),
    ] {
        let found = render(&format!("{start}{}{end}", link.repeat(links - 4)), context!(), NEVER);
        assert!(!found.is_err_and(|cause| Abort::of(&cause) == Some(Abort::Exceeded)), "{link}");
        assert_stopped(&format!("{start}{}{end}", link.repeat(links)), "words and signs");
    }
}

#[test]
fn the_clock_stops_what_fuel_does_not_see() {
    for work in
        ["{% set y = a == b %}", "{% set y = a[0] %}", "{% set y = a.count('b') %}", "{% for c in a %}{% endfor %}"]
    {
        let found = render(work, context!(a => "a", b => "b"), Duration::ZERO);
        assert_eq!(found.unwrap_err().kind(), ErrorKind::OutOfFuel, "{work}");
    }
}

/// A thread that sleeps is off the CPU, like one that is suspended or starved.
#[test]
fn time_off_the_cpu_does_not_count() {
    let limit = Duration::from_millis(200);
    let suspend = Value::from_function(move || thread::sleep(2 * limit));
    assert_eq!(render("{% set y = suspend() %}{{ 'a' }}", context!(suspend), limit).unwrap(), "a");
}

#[test]
fn time_on_the_cpu_still_counts_after_a_pause() {
    let limit = Duration::from_millis(20);
    let suspend = Value::from_function(move || thread::sleep(2 * limit));
    let spin = Value::from_function(move || {
        let started = cpu_time::ThreadTime::now();
        while started.elapsed() < limit / 2 {}
    });
    let source = "{% set y = suspend() %}{% for i in range(3) %}{% set y = spin() %}{% endfor %}";
    assert_eq!(render(source, context!(suspend, spin), limit).unwrap_err().kind(), ErrorKind::OutOfFuel);
}

#[test]
fn the_checks_leave_control_flow_as_it_was() {
    let source = "{% macro list(items, mark='-') %}{% for item in items if item != 3 recursive %}\
        {% if item is iterable %}({{ loop(item) }}){% elif item > 4 %}{% break %}{% else %}{{ mark ~ item }}{% endif %}\
        {% else %}none{% endfor %}{{ caller() if caller }}{% endmacro %}\
        {% call list(*[[1, [2, 3, []], 4, 5, 1][:]], **{'mark': '+'}) %}{{ (0 or 1 + 1) and 1 < 9 // 2 * 0.5 ** 2 * 2 < 3 }}{% endcall %}\
        {% for key, group in [{'k': 1}] | groupby('k') %} {{ key }}{% endfor %}{{ ([{'k': 7}] | groupby('k') | first).grouper }}";
    let plain = Environment::new().render_str(source, context!()).unwrap();
    assert!(plain.starts_with("+1(+2") && plain.ends_with("+4True 17"), "{plain}");
    assert_eq!(rendered(source), plain);
}

#[test]
fn renderings_of_one_compiled_template_share_no_state_or_limit() {
    let source = "{% set n = namespace(x=[0]) %}{% set n.x = n.x + [item] %}{{ n.x }}\
        {% for i in range(times) %}{{ text }}{% endfor %}";
    let template = CompiledTemplate::new(source).unwrap();
    let text = "a".repeat(1 << 20);
    let render = |item: i32, times: i32, limit| template.render(context!(item, times, text => text.as_str()), limit);
    assert_eq!(render(1, 0, NEVER).unwrap(), "[0, 1]");
    assert!(render(2, 999, NEVER).is_err_and(|cause| cause.to_string().contains("64 MiB")));
    assert_eq!(render(3, 0, Duration::ZERO).unwrap_err().kind(), ErrorKind::OutOfFuel);
    assert_eq!(render(4, 0, NEVER).unwrap(), "[0, 4]");
}

/// What MiniJinja makes of a template without the checks.
fn unchecked(source: &str) -> Result<String, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_debug(false);
    environment.render_named_str(NAME, source, context!())
}

#[test]
fn the_checks_leave_expressions_and_statements_as_they_were() {
    for source in [
        "{{ 1 + 2 * 3 - 4 // 2 ** 2 % 3 }} {{ 1 ~ 2 * 3 ~ 4 }} {{ -[1][0] | abs }} {{ 2 * -3 ** 2 }} {{ 7 - 1 - 2 - 3 }}",
        "{{ not[] }} {{ 1 not in[2] }} {{ 1 < 2 < 3 > 4 }} {{ 1 if 0 else 2 if[] else(3,) }} {{ (1 if 0) ~ () }}",
        "{{ 6 is divisibleby 3 }} {{ 1 is not in [1] }} {{ 1 is eq [1][0] and x is undefined }} {{ 1 is odd | string }}",
        "{{ 1e+2 + 0x1e+2 + 1_0.5 + 1.e1 }} {{ [[1, 2]].0.1 }} {{ 'a' \"b\" | upper }} {{ 'abc'[::-1][1:] }}",
        "{{ {'a': {'b': '}}'}}['a'].b }} {{ '%}\\'é' }} {{ {'a': 1}['b'] is defined }} {{ range(3) | list }}",
        "{% set a, (b, c) = 1, [2, 3] %}{% set d = a, %}{% with e = a + b, (f, g) = [c, d] %}{{ [e, f, g] }}{% endwith %}",
        "{% set n = namespace() %}{% set n.a, b, n.c = 1, 2, 3 -%} {{ [n.a, b, n.c] }}",
        "{% set n = namespace() %}{% set n.a | upper | trim %} a{% set n.b %}b{% endset %} {% endset %}\n{{ n.a ~ n.b }}",
        "{% filter upper | replace('A', 'b' * 2) %}a{% endfilter %}{% block b %}c{% endblock b %}{{ self.b() }}",
        "{% macro m(a=[1] + [2]) %}{{ caller(a[1]) }}{% endmacro %}{% call(x) m() %}{{ x }}{% endcall %}{% do range(1) %}",
        "{% raw %}{{ a * b }}{% endraw x %}{% endraw %}{# {{ ' #}{#-#} {% autoescape true %}<{{ '<' }}{% endautoescape %}",
    ] {
        assert_eq!(rendered(source), unchecked(source).unwrap(), "{source}");
    }
}

#[test]
fn the_checks_leave_whitespace_as_it_was() {
    let controls = ["", "-", "+"];
    let tags = ["{{< 1 >}}", "{%< set n.a = 1 >%}", "{#< a >#}", "{%< raw >%} \n {%< endraw >%}"];
    for tag in tags {
        for (left, right) in controls.into_iter().flat_map(|left| controls.map(|right| (left, right))) {
            let tag = tag.replace('<', left).replace('>', right);
            let source = ["{% set n = namespace() %}", "  ", "\n  ", " a ", "\n\nb\n\t", "", "\n", "\n"].join(&tag);
            assert_eq!(rendered(&source), unchecked(&source).unwrap(), "{source:?}");
        }
    }
}

#[test]
fn the_checks_leave_errors_as_they_were() {
    for source in [
        "a\n{{ 1 + }}",
        "{{ [1 }}\n",
        "\n{{ 'a",
        "{# a",
        "{% raw %}",
        "{% if 1 %}\na",
        "{% endset %}",
        "{% unknown a=1 %}",
        "{{ a ? b }}",
        "{% for a.b in c %}{% endfor %}",
        "a\n{{ 1 +\n 2 }}\n{{ [] + 1 }}",
        "{% set a = 1 %}\n{% set a.b = 1 %}",
        "{% include 'other' %}",
    ] {
        let found = render(source, context!(), NEVER).unwrap_err();
        assert_eq!(found.to_string(), unchecked(source).unwrap_err().to_string(), "{source}");
    }
}

#[test]
fn no_form_of_syntax_avoids_the_checks() {
    for source in [
        "{% set y = l, l %}",
        "{% set y = (l, l) %}",
        "{% with y = l + l %}{% endwith %}",
        "{% if 1 is in [l, l] %}{% endif %}",
        "{% for y in [1] if l * 2 %}{% endfor %}",
        "{% macro m(a=l * 2) %}{% endmacro %}{{ m() }}",
        "{% set range = dict %}{% set y = range(a=l, b=l) %}",
        "{% set y | batch(3, l) | length %}a{% endset %}",
        "{% set n = namespace() %}{% for i in [1] %}{% set n.a, b = l, 1 %}{% set n.b, b = l, 1 %}{% endfor %}",
        "{% include l * 2 %}",
    ] {
        assert_stopped(&format!("{{% set l = ['a' * 1048576] * 40 %}}{source}"), "64 MiB");
    }
    let text = " ".repeat(1 << 20);
    for body in [format!("{{% raw %}}{text}.{{% endraw %}}"), format!("{{#-#}}{text}{{# #}}")] {
        assert_stopped(&format!("{{% for i in range(999) %}}{body}{{% endfor %}}"), "64 MiB");
    }
    assert_stopped(&format!("{{% macro {}(a) %}}{{% endmacro %}}", checks::SIZED), "not supported");
    assert_stopped(&format!("{{% include '{NAME}' %}}"), "non-existing");
}

#[test]
fn long_chains_have_room_for_their_checks() {
    assert_eq!(rendered(&format!("{{{{ 0{} }}}}", " + 1".repeat(250))), "250");
    assert_eq!(rendered(&format!("{{{{ 'a'{} }}}}", " | trim".repeat(140))), "a");
}

/// The template builds 1 GiB of strings in all, which is most of the fuel.
#[test]
fn the_checks_take_no_fuel_for_the_size_of_a_value() {
    let source = grown("'a' * 1048576", "n.x + 'b'", 1000) + "{{ n.x[-1] }}";
    assert_eq!(rendered(&source), "b");
}

#[test]
fn a_namespace_prints_as_in_jinja() {
    let source =
        "{% set n = namespace(b='x', a=[1e-7]) %}{% set n.c = none %}{% set n.b = 'y' %}{{ n }} {{ [namespace()] }}";
    assert_eq!(rendered(source), "<Namespace {'b': 'y', 'a': [1e-07], 'c': None}> [<Namespace {}>]");
}
