//! `/v1/embeddings` as OpenAI has it, and `/v1/rerank` as Jina, Cohere and vLLM have it.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::error::{Refusal, Result};
use super::fields::Fields;
use super::places::Reservation;
use super::prompts::Prompt;
use super::{Engine, Worker};
use crate::Task;
use crate::schedule::{Input, InputJob};
use crate::text::TooLong;

/// OpenAI's limit.
const MAX_INPUTS: usize = 2_048;
/// Over all of a request's inputs. A long query is repeated for each document.
const MAX_TOKENS: usize = 1 << 20;

/// A request whose inputs are in the queue.
pub(super) struct Submitted {
    rows: oneshot::Receiver<std::result::Result<Vec<Vec<f32>>, String>>,
    tokens: usize,
    form: Form,
}

enum Form {
    Embeddings {
        dimensions: usize,
        encoding: Encoding,
    },
    /// With the documents, if they are to be given back.
    Ranking {
        top_n: usize,
        documents: Option<Vec<String>>,
    },
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    Float,
    Base64,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
enum Inputs {
    Several(Vec<Prompt>),
    One(Prompt),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, or an object with a string as its text")]
enum Document {
    Text(String),
    Object { text: String },
}

/// It is written straight out, since as a tree of values its floats would gain digits and take eight times the memory.
#[derive(Serialize)]
struct List<'a> {
    object: &'static str,
    model: &'a str,
    data: Vec<Embedding>,
    usage: Value,
}

#[derive(Serialize)]
struct Embedding {
    object: &'static str,
    index: usize,
    embedding: Encoded,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Encoded {
    Floats(Vec<f32>),
    Base64(String),
}

impl Engine {
    pub(super) fn submit_embeddings(&self, body: &[u8], place: Reservation) -> Result<Submitted> {
        let mut fields = Fields::parse(body)?;
        let given = match fields.require("input")? {
            Inputs::Several(inputs) => inputs,
            Inputs::One(input) => vec![input],
        };
        let width = self.summary.width;
        let dimensions = fields.within("dimensions", 1..=width)?.unwrap_or(width);
        let encoding = fields.take("encoding_format")?.unwrap_or(Encoding::Float);
        fields.allow("truncate", &[false.into()]);
        fields.finish()?;
        let encode = |name: &str, given| {
            let tokens = match given {
                Prompt::Text(text) => self.vocabulary.encode_input(&text, self.summary.context),
                Prompt::Tokens(ids)
                    if ids.iter().all(|id| (*id as usize) < self.vocabulary.size()) =>
                {
                    Ok(ids)
                }
                Prompt::Tokens(_) => {
                    let size = self.vocabulary.size();
                    let problem = format!(
                        "may have token ids below {size} only, of this model's own tokeniser; send text"
                    );
                    return Err(Refusal::invalid(name, problem));
                }
            };
            Ok(tokens.map(|tokens| Input { tokens, second_segment: None }))
        };
        self.submit_inputs(
            ("input", given),
            encode,
            Form::Embeddings { dimensions, encoding },
            place,
        )
    }

    pub(super) fn submit_ranking(&self, body: &[u8], place: Reservation) -> Result<Submitted> {
        let mut fields = Fields::parse(body)?;
        let query: String = fields.require("query")?;
        let documents = fields.require::<Vec<Document>>("documents")?.into_iter();
        let documents = documents
            .map(|(Document::Text(text) | Document::Object { text })| text)
            .collect::<Vec<_>>();
        // vLLM's clients send zero for all.
        let top_n = fields.take("top_n")?.filter(|count| *count > 0).unwrap_or(usize::MAX);
        let returns_documents = fields.take("return_documents")?.unwrap_or(false);
        fields.allow("truncate", &[false.into()]);
        fields.finish()?;
        let query = self.vocabulary.encode_unframed(&query, self.summary.context);
        let query = query.map_err(|TooLong(least)| self.too_long("query", least))?;
        let encode = |_: &str, document: String| {
            let pair = self.vocabulary.encode_pair(&query, &document, self.summary.context);
            Ok(pair.map(|(tokens, second)| Input { tokens, second_segment: Some(second) }))
        };
        let form = Form::Ranking { top_n, documents: returns_documents.then(|| documents.clone()) };
        self.submit_inputs(("documents", documents), encode, form, place)
    }

    fn submit_inputs<T>(
        &self,
        (field, given): (&str, Vec<T>),
        encode: impl Fn(&str, T) -> Result<std::result::Result<Input, TooLong>>,
        form: Form,
        place: Reservation,
    ) -> Result<Submitted> {
        if !(1..=MAX_INPUTS).contains(&given.len()) {
            return Err(Refusal::invalid(
                field,
                format_args!("must have from 1 to {MAX_INPUTS} items"),
            ));
        }
        let mut inputs = Vec::new();
        let mut tokens = 0;
        for (position, item) in given.into_iter().enumerate() {
            let name = format!("{field}[{position}]");
            let input = self.fitting(&name, encode(&name, item)?)?;
            tokens += input.tokens.len();
            if tokens > MAX_TOKENS {
                return Err(Refusal::invalid(
                    field,
                    format_args!("may have {MAX_TOKENS} tokens in all"),
                ));
            }
            inputs.push(input);
        }
        let (reply, rows) = oneshot::channel();
        if let Worker::Inputs(runner) = &self.worker {
            runner.submit(InputJob {
                tenant: place.tenant,
                inputs,
                reply,
                _place: Box::new(place),
            });
        }
        Ok(Submitted { rows, tokens, form })
    }

    /// An input is never cut.
    fn fitting(&self, name: &str, encoded: std::result::Result<Input, TooLong>) -> Result<Input> {
        match encoded {
            Ok(input) if input.tokens.is_empty() => Err(Refusal::invalid(name, "is empty")),
            Ok(input) if input.tokens.len() <= self.summary.context => Ok(input),
            Ok(input) => Err(self.too_long(name, input.tokens.len())),
            Err(TooLong(least)) => Err(self.too_long(name, least)),
        }
    }

    fn too_long(&self, name: &str, least: usize) -> Refusal {
        let context = self.summary.context;
        let problem = format!(
            "comes to at least {least} tokens, but the model's context is {context} tokens"
        );
        Refusal::in_field("context_length_exceeded", name, problem)
    }
}

impl Submitted {
    pub async fn reply(self, engine: Arc<Engine>) -> Result<Vec<u8>> {
        let Submitted { rows, tokens, form } = self;
        let rows = rows.await.unwrap_or(Err("it has stopped".into())).map_err(Refusal::internal)?;
        if !rows.iter().flatten().all(|value| value.is_finite()) {
            return Err(Refusal::internal(
                "the model's output is not a number; its file may be corrupt",
            ));
        }
        // Writing millions of floats would hold up the streams that share this thread.
        let write = move || {
            let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
            let model = &engine.summary.name;
            match form {
                Form::Embeddings { dimensions, encoding } => {
                    let data = rows.into_iter().enumerate().map(|(index, row)| Embedding {
                        object: "embedding",
                        index,
                        embedding: encoded(row, dimensions, encoding),
                    });
                    serde_json::to_vec(&List { object: "list", model, data: data.collect(), usage })
                }
                Form::Ranking { top_n, documents } => {
                    let results = ranking(&rows, engine.summary.task, top_n, documents.as_deref());
                    let id = super::random_id("rerank-");
                    serde_json::to_vec(
                        &json!({"id": id, "model": model, "results": results, "usage": usage}),
                    )
                }
            }
        };
        let written = tokio::task::spawn_blocking(write).await.map_err(Refusal::internal)?;
        written.map_err(Refusal::internal)
    }
}

/// The row's first `dimensions`, scaled to a length of one.
fn encoded(mut row: Vec<f32>, dimensions: usize, encoding: Encoding) -> Encoded {
    row.truncate(dimensions);
    let length = row.iter().map(|value| f64::from(*value).powi(2)).sum::<f64>().sqrt().max(1e-12);
    let unit = row.into_iter().map(|value| (f64::from(value) / length) as f32);
    match encoding {
        Encoding::Float => Encoded::Floats(unit.collect()),
        Encoding::Base64 => Encoded::Base64(
            BASE64_STANDARD.encode(unit.flat_map(f32::to_le_bytes).collect::<Vec<_>>()),
        ),
    }
}

/// The best come first, and among equals the earlier.
fn ranking(
    rows: &[Vec<f32>],
    task: Task,
    top_n: usize,
    documents: Option<&[String]>,
) -> Vec<Value> {
    let mut logits = rows.iter().map(|row| f64::from(row[0])).enumerate().collect::<Vec<_>>();
    logits.sort_by(|a, b| b.1.total_cmp(&a.1));
    let result = |(index, logit): (usize, f64)| {
        let has_sigmoid = task == Task::Rerank { has_sigmoid: true };
        let score = if has_sigmoid { (1.0 + (-logit).exp()).recip() } else { logit };
        let mut result = json!({"index": index, "relevance_score": score});
        if let Some(documents) = documents {
            result["document"] = json!({"text": documents[index]});
        }
        result
    };
    logits.into_iter().take(top_n).map(result).collect()
}

#[cfg(test)]
mod tests;
