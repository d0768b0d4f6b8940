use std::num::NonZeroU16;

use super::*;
use crate::Settings;
use crate::testing::*;

const EMBEDDINGS: &str = "/v1/embeddings";
const RERANK: &str = "/v1/rerank";

fn numbers(list: &Value) -> Vec<f64> {
    serde_json::from_value(list.clone()).unwrap()
}

fn assert_close(found: &[f64], expected: &[f64], tolerance: f64) {
    let is_close = found.len() == expected.len()
        && found.iter().zip(expected).all(|(a, b)| (a - b).abs() < tolerance);
    assert!(is_close, "{found:?} is not {expected:?}");
}

async fn embed(engine: &Arc<Engine>, body: Value) -> Vec<Vec<f64>> {
    let reply = reply(engine, EMBEDDINGS, &body).await;
    reply["data"].as_array().unwrap().iter().map(|item| numbers(&item["embedding"])).collect()
}

async fn refused(engine: &Arc<Engine>, path: &str, body: Value) -> Value {
    let (status, text) = send(engine, path, &body).await;
    assert_eq!(status, 400, "{text}");
    serde_json::from_str::<Value>(&text).unwrap()["error"].take()
}

#[tokio::test]
async fn embeddings_match_transformers_from_safetensors_and_from_gguf() {
    for model in ["bert", "xlmr", "qwen3-embedding"].map(|name| format!("families/{name}")) {
        let expected: Value = expected(&model);
        for file in ["", "model.gguf"] {
            let engine = engine(&format!("{model}/{file}"));
            let reply = reply(&engine, EMBEDDINGS, &json!({"input": expected["texts"]})).await;
            let tokens = numbers(&expected["tokens"]).iter().sum::<f64>() as u64;
            assert_eq!(
                reply["usage"],
                json!({"prompt_tokens": tokens, "total_tokens": tokens}),
                "{model} {file}"
            );
            for (index, row) in expected["embeddings"].as_array().unwrap().iter().enumerate() {
                assert_eq!(reply["data"][index]["index"], index);
                assert_close(&numbers(&reply["data"][index]["embedding"]), &numbers(row), 0.001);
            }
        }
    }
}

#[tokio::test]
async fn scores_match_transformers_and_come_sorted() {
    for (model, file) in
        [("bert-reranker", ""), ("xlmr-reranker", ""), ("xlmr-reranker", "model.gguf")]
    {
        let expected: Value = expected(&format!("families/{model}"));
        let engine = engine(&format!("families/{model}/{file}"));
        let documents =
            json!([expected["texts"][0], {"text": expected["texts"][1]}, expected["texts"][2]]);
        let body = json!({"query": expected["query"], "documents": documents, "top_n": 2, "return_documents": true});
        let reply = reply(&engine, RERANK, &body).await;
        assert_eq!(
            reply["usage"]["total_tokens"],
            numbers(&expected["tokens"]).iter().sum::<f64>() as u64
        );
        let mut logits = numbers(&expected["logits"]).into_iter().enumerate().collect::<Vec<_>>();
        logits.sort_by(|a, b| b.1.total_cmp(&a.1));
        let results = reply["results"].as_array().unwrap();
        assert_eq!(results.len(), 2);
        for (result, (index, logit)) in results.iter().zip(logits) {
            assert_eq!(
                (&result["index"], &result["document"]["text"]),
                (&index.into(), &expected["texts"][index])
            );
            let score = result["relevance_score"].as_f64().unwrap();
            assert_close(&[(score / (1.0 - score)).ln()], &[logit], 0.003);
        }
    }
}

#[tokio::test]
async fn a_cross_encoder_that_asks_for_no_sigmoid_gives_its_logit() {
    let (folder, settings) = copy_of("families/bert-reranker");
    edit_json(&folder.path().join("config.json"), |config| {
        config["sbert_ce_default_activation_function"] = "torch.nn.modules.linear.Identity".into();
    });
    let engine = Engine::start(&settings, &Arc::default()).unwrap();
    let expected: Value = expected("families/bert-reranker");
    let reply = reply(
        &engine,
        RERANK,
        &json!({"query": expected["query"], "documents": [expected["texts"][0]]}),
    )
    .await;
    assert_close(
        &[reply["results"][0]["relevance_score"].as_f64().unwrap()],
        &numbers(&expected["logits"])[..1],
        0.003,
    );
}

#[tokio::test]
async fn an_embedding_is_the_same_alone_or_batched_and_in_one_step_or_several() {
    let mut random = fastrand::Rng::with_seed(3);
    let inputs = (0..40)
        .map(|_| (0..random.usize(1..128)).map(|_| random.u32(..50)).collect())
        .collect::<Vec<Vec<_>>>();
    for model in ["families/bert", "families/qwen3-embedding"] {
        let whole = engine(model);
        let mut alone = Vec::new();
        for input in &inputs {
            alone.extend(embed(&whole, json!({"input": input})).await);
        }
        let one = NonZeroU16::new(1).unwrap();
        let in_parts =
            Settings { step_tokens: NonZeroU16::new(37), max_sequences: one, ..settings(model) };
        for engine in [whole, Engine::start(&in_parts, &Arc::default()).unwrap()] {
            let halves =
                [&inputs[..25], &inputs[25..]].map(|half| embed(&engine, json!({"input": half})));
            assert_eq!(futures_util::future::join_all(halves).await.concat(), alone, "{model}");
        }
    }
}

#[tokio::test]
async fn fewer_dimensions_have_a_length_of_one_in_either_encoding() {
    let engine = engine("families/bert");
    let whole = embed(&engine, json!({"input": "the roof"})).await.remove(0);
    let length = whole[..5].iter().map(|value| value * value).sum::<f64>().sqrt();
    let expected = whole[..5].iter().map(|value| value / length).collect::<Vec<_>>();
    assert_close(
        &embed(&engine, json!({"input": "the roof", "dimensions": 5})).await[0],
        &expected,
        1e-6,
    );

    let body = json!({"input": "the roof", "dimensions": 5, "encoding_format": "base64"});
    let reply = reply(&engine, EMBEDDINGS, &body).await;
    let bytes = BASE64_STANDARD.decode(reply["data"][0]["embedding"].as_str().unwrap()).unwrap();
    let floats = bytes.as_chunks().0.iter().map(|four| f32::from_le_bytes(*four).into());
    assert_close(&floats.collect::<Vec<_>>(), &expected, 1e-6);
}

#[tokio::test]
async fn an_input_that_is_too_long_is_refused_and_not_cut() {
    let (folder, settings) = copy_of("families/bert");
    std::fs::write(folder.path().join("sentence_bert_config.json"), r#"{"max_seq_length": 12}"#)
        .unwrap();
    let embedder = Engine::start(&settings, &Arc::default()).unwrap();
    assert_eq!(embed(&embedder, json!({"input": "roof ".repeat(10)})).await.len(), 1);
    let error =
        refused(&embedder, EMBEDDINGS, json!({"input": ["roof", "roof ".repeat(11)]})).await;
    assert_eq!(
        (&error["code"], &error["param"]),
        (&"context_length_exceeded".into(), &"input[1]".into())
    );
    assert!(
        error["message"].as_str().unwrap().contains("13 tokens, but the model's context is 12")
    );

    let body =
        json!({"query": "roof ".repeat(63), "documents": ["roof ".repeat(62), "roof ".repeat(63)]});
    assert_eq!(
        refused(&engine("families/bert-reranker"), RERANK, body).await["param"],
        "documents[1]"
    );
}

#[tokio::test]
async fn a_request_that_the_model_cannot_serve_names_its_field() {
    let embedder = engine("families/bert");
    for (body, param) in [
        (json!({"input": []}), "input"),
        (json!({"input": [[]]}), "input[0]"),
        (json!({"input": [100_000]}), "input[0]"),
        (json!({"input": vec!["a"; 2_049]}), "input"),
        (json!({"input": "a", "dimensions": 33}), "dimensions"),
        (json!({"input": "a", "encoding_format": "int8"}), "encoding_format"),
        (json!({"input": "a", "truncate": true}), "truncate"),
    ] {
        assert_eq!(refused(&embedder, EMBEDDINGS, body).await["param"], param);
    }
    for (engine, path, advice) in [
        (embedder.clone(), CHAT, EMBEDDINGS),
        (embedder, RERANK, EMBEDDINGS),
        (engine("qwen3"), EMBEDDINGS, CHAT),
    ] {
        assert!(
            refused(&engine, path, json!({})).await["message"].as_str().unwrap().contains(advice)
        );
    }
}

#[tokio::test]
async fn inputs_are_made_lower_case_if_the_model_asks() {
    let (folder, settings) = copy_of("families/xlmr");
    let both = json!({"input": ["The Café", "the café"]});
    let cased = embed(&Engine::start(&settings, &Arc::default()).unwrap(), both.clone()).await;
    std::fs::write(folder.path().join("sentence_bert_config.json"), r#"{"do_lower_case": true}"#)
        .unwrap();
    let lowered = embed(&Engine::start(&settings, &Arc::default()).unwrap(), both).await;
    assert!(cased[0] != cased[1] && lowered == [cased[1].clone(), cased[1].clone()]);
}
