//! A model's chat template, rendered as Hugging Face's `transformers` renders it.

use std::path::PathBuf;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind, Value, context};
use tenstow_core::{Result, bail, error};

use super::tokenizer::special_tokens;
use crate::model_folder::ModelFolder;

const NAME: &str = "chat_template";
/// The instructions that one rendering may take: far more than any chat needs, but an end to a template that loops.
const FUEL: u64 = 50_000_000;

pub struct ChatTemplate {
    environment: Environment<'static>,
    path: PathBuf,
}

impl ChatTemplate {
    /// The template of `folder`, if it has one.
    pub fn read(folder: &ModelFolder) -> Result<Option<Self>> {
        let Some((file, source)) = find(folder)?.filter(|(_, source)| !source.trim().is_empty()) else {
            return Ok(None);
        };
        let path = folder.path(file);
        match environment(&source, special_tokens(folder)?) {
            Ok(environment) => Ok(Some(Self { environment, path })),
            Err(cause) => bail!(InvalidModel, "{} has an invalid chat template: {}", path.display(), explain(&cause)),
        }
    }

    /// The prompt for the next reply. `messages` are the user's and the model's in turn, and start and end with the user's.
    pub fn render(&self, messages: &[String]) -> Result<String> {
        render(&self.environment, messages).map_err(|cause| {
            error!(InvalidModel, "the chat template of {} fails: {}", self.path.display(), explain(&cause))
        })
    }
}

/// The name of the file that has the template, and the template.
fn find(folder: &ModelFolder) -> Result<Option<(&'static str, String)>> {
    if let Some(source) = folder.text("chat_template.jinja")? {
        return Ok(Some(("chat_template.jinja", source)));
    }
    for file in ["tokenizer_config.json", "chat_template.json"] {
        let config = folder.json(file)?;
        let source = match &config["chat_template"] {
            serde_json::Value::Null => continue,
            serde_json::Value::Array(named) => {
                let default = named.iter().find(|entry| entry["name"] == "default").or(named.first());
                default.and_then(|entry| entry["template"].as_str())
            }
            source => source.as_str(),
        };
        let Some(source) = source else {
            let path = folder.path(file);
            bail!(InvalidModel, "{}: chat_template must be text, or a list of named templates", path.display())
        };
        return Ok(Some((file, source.into())));
    }
    Ok(None)
}

fn environment(source: &str, special_tokens: Vec<(String, String)>) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", to_json);
    // MiniJinja can iterate over none, which Jinja cannot.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(failure(message)));
    // The time stands still, so that each turn of a chat starts as the last did and can reuse the KV cache.
    let now = jiff::ZonedDateTime::now();
    environment
        .add_function("strftime_now", move |format: &str| jiff::fmt::strtime::format(format, &now).map_err(failure));
    special_tokens.into_iter().for_each(|(name, text)| environment.add_global(name, text));
    // Jinja reads every line break as a line feed.
    environment.add_template_owned(NAME, without_generation_tags(&source.replace("\r\n", "\n")))?;
    Ok(environment)
}

fn render(environment: &Environment<'_>, messages: &[String]) -> Result<String, Error> {
    let roles = ["user", "assistant"].into_iter().cycle();
    let messages: Value = roles.zip(messages).map(|(role, content)| context! { role, content }).collect();
    environment
        .get_template(NAME)?
        .render(context! { messages, add_generation_prompt => true, tools => (), documents => () })
}

fn explain(cause: &Error) -> String {
    let line = cause.line().map_or(String::new(), |line| format!(" (line {line})"));
    cause.detail().map_or_else(|| cause.kind().to_string(), String::from) + &line
}

fn failure(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// `tojson` without the escapes that make it safe in HTML, which no model was trained on.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    options.get::<Option<Value>>("ensure_ascii")?;
    let json = minijinja::filters::tojson(value, None, options)?.to_string();
    let restore =
        |text: String, letter: char| text.replace(&format!("\\u{:04x}", u32::from(letter)), &letter.to_string());
    let between_backslashes = json.split(r"\\").map(|piece| "<>&'".chars().fold(piece.into(), restore));
    Ok(between_backslashes.collect::<Vec<_>>().join(r"\\"))
}

/// `source` with a plain block for each `{% generation %}`, a tag of `transformers` that only marks text for training.
fn without_generation_tags(source: &str) -> String {
    let replace = |piece: &str| {
        let tag = piece.split("%}").next().unwrap_or(piece);
        match tag.trim_matches(|letter: char| letter.is_whitespace() || "-+".contains(letter)) {
            "generation" => piece.replacen("generation", "if true", 1),
            "endgeneration" => piece.replacen("endgeneration", "endif", 1),
            _ => piece.into(),
        }
    };
    source.split("{%").map(replace).collect::<Vec<_>>().join("{%")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rendered(source: &str, messages: &[&str]) -> Result<String, Error> {
        let messages: Vec<_> = messages.iter().map(|&message| message.into()).collect();
        render(&environment(source, vec![("bos_token".into(), "<s>".into())])?, &messages)
    }

    #[test]
    fn templates_have_what_transformers_gives_them() {
        for (source, wanted) in [
            (
                "{{ bos_token }}{% for m in messages %}\r\n  {% if m.role == 'user' %}\r\n{{ m['content'] | trim }}\r\n  {% endif %}\r\n{% endfor %}\r\n",
                "<s>a\n<é'\\u003c\n",
            ),
            ("{{ messages[-1] | tojson(ensure_ascii=False) }}", r#"{"role": "user", "content": "<é'\\u003c"}"#),
            ("{{ messages[1].content.split('</think>')[-1].lstrip('\\n').startswith('b') and 'yes' }}", "yes"),
            (
                "{% set ns = namespace(n=0) %}{% for m in messages[::-1] %}{% set ns.n = ns.n + 1 %}{% break %}{% endfor %}{{ ns.n }}",
                "1",
            ),
            (
                "{% if tools is none and tools is not iterable and add_generation_prompt %} {%- generation -%} g{% endgeneration %}{% endif %}",
                "g",
            ),
            ("{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') | length }}{% endif %}", "11"),
        ] {
            assert_eq!(rendered(source, &[" a ", "<think></think>\nb", "<é'\\u003c"]).unwrap(), wanted, "{source}");
        }
    }

    #[test]
    fn a_template_can_refuse() {
        let refusal = rendered("{{ raise_exception('roles must alternate') }}", &["a"]).unwrap_err();
        assert!(refusal.to_string().contains("roles must alternate"));
    }
}
