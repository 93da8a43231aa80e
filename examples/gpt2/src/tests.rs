//! Checks that need no download. `.ci/gpt2.py` holds the program to `transformers`.

use serde_json::json;
use stepscope::prelude::*;

use crate::{
    cache::Cache,
    common::Meter,
    config::Config,
    finetune::{Corpus, Trainer},
    generate::{Sampling, generate},
    model::Gpt2,
    pretrained::Pretrained,
    score::score,
    text::Tokenizer,
};

#[path = "../../../tests/common/mod.rs"]
mod support;

fn run_model_checks(device: &Device) -> Result<()> {
    let _alone = support::alone();
    the_cache_gives_the_logits_of_a_whole_pass(device)?;
    lora_learns_and_survives_merging_and_saving(device)
}

#[test]
fn the_model_works_on_the_cpu() -> Result<()> {
    run_model_checks(&Device::cpu())
}

#[test]
#[ignore = "needs a GPU"]
fn the_model_works_on_the_gpu() -> Result<()> {
    run_model_checks(&Device::cuda(0)?)
}

fn tiny(device: &Device) -> Pretrained {
    let pretrained = Pretrained::random(2, 2, 16, 12).unwrap();
    pretrained.model.to(device).unwrap();
    pretrained
}

#[eval_step]
fn last_logits(model: &Gpt2, tokens: &[i64]) -> Result<Vec<f64>> {
    let states = model.states(
        &step.input(Tensor::from_slice(tokens, [1, tokens.len()])),
        None,
    );
    model.logits(&states.select(1, -1)).to_vec()
}

fn the_cache_gives_the_logits_of_a_whole_pass(device: &Device) -> Result<()> {
    let model = tiny(device).model;
    // Large weights make attention sharp, so that a wrong key shows.
    for (_, param) in model.named_params() {
        param.set(Tensor::randn(param.shape()) * 0.5);
    }
    let tokens = [5, 200, 31, 7, 7, 90, 1, 255, 64, 3, 18, 42];
    let mut cache = Cache::new(&model.config, tokens.len(), device)?;
    for prompt in [4, 1] {
        cache.clear();
        for end in prompt..=tokens.len() {
            let logits = cache.feed(&model, &tokens[cache.len()..end])?;
            let logits = Vec::from_iter(logits.into_iter().map(f64::from));
            support::assert_close(&logits, &last_logits(&model, &tokens[..end])?, 1e-4);
        }
    }
    let greedy = Sampling {
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
    };
    let past_the_context = generate(&model, device, &tokens[..3], 30, greedy).unwrap();
    assert_eq!(past_the_context.len(), 30);
    Ok(())
}

fn lora_learns_and_survives_merging_and_saving(device: &Device) -> Result<()> {
    let (mut pretrained, text) = (tiny(device), "né à paris, ".repeat(40));
    let Pretrained {
        model, tokenizer, ..
    } = &mut pretrained;
    let corpus = &Corpus::new(&text, tokenizer, 8, 25).unwrap();
    let held_out = corpus.held_out.clone();
    let (before, frozen) = (score(model, &held_out, 8)?, model.state());
    model.add_lora(2)?;
    let meter = &mut Meter::new(device, 10);
    Trainer {
        model,
        corpus,
        meter,
        rows: 2,
    }
    .train(10, 2e-2)
    .unwrap();
    let (after, trained) = (score(model, &held_out, 8)?, model.state());
    assert!(after < before - 0.05, "from {before} to {after}");
    for (name, tensor) in &frozen {
        assert_eq!(support::values(tensor), support::values(&trained[name]));
    }

    model.merge_lora();
    let folder = tempfile::tempdir()?;
    pretrained.save(folder.path()).unwrap();
    let loaded = Pretrained::load(folder.path().to_str().unwrap(), device).unwrap();
    support::assert_close(
        &[score(&loaded.model, &held_out, 8)?.into()],
        &[after.into()],
        1e-5,
    );
    assert_eq!(
        loaded.tokenizer.encode(&text).unwrap(),
        pretrained.tokenizer.encode(&text).unwrap()
    );
    Ok(())
}

#[test]
fn sampling_gives_each_token_its_share() {
    let logits = [0.1_f32, 0.4, 0.2, 0.3].map(f32::ln);
    let shares = |temperature, top_k, top_p| {
        let (sampling, mut counts) = (
            Sampling {
                temperature,
                top_k,
                top_p,
            },
            [0; 4],
        );
        (0..630).for_each(|n| counts[sampling.pick(&logits, (n as f64 + 0.5) / 630.0)] += 1);
        counts
    };
    assert_eq!(shares(1.0, 0, 1.0), [63, 252, 126, 189]);
    assert_eq!(shares(0.5, 9, 1.0), [21, 336, 84, 189]);
    assert_eq!(shares(1.0, 2, 1.0), [0, 360, 0, 270]);
    assert_eq!(shares(1.0, 0, 0.75), [0, 280, 140, 210]);
    assert_eq!(shares(1.0, 3, 0.75), [0, 360, 0, 270]);
    assert_eq!(shares(1.0, 0, 0.0), [0, 630, 0, 0]);
    assert_eq!(shares(0.0, 0, 1.0), [0, 630, 0, 0]);
}

#[test]
fn the_start_of_a_text_has_the_tokens_of_the_whole() {
    let (tokenizer, text) = (Tokenizer::of_bytes().unwrap(), "日本語 é ".repeat(100));
    let all = tokenizer.encode(&text).unwrap();
    assert_eq!(tokenizer.encode_start(&text, 7).unwrap(), all[..7]);
    assert_eq!(tokenizer.encode_start(&text, 5000).unwrap(), all);
    assert_eq!(tokenizer.decode(&all).unwrap(), text);
}

#[test]
fn a_bad_config_names_its_fault() {
    let cases = [
        (json!({ "model_type": "bert" }), "\"bert\""),
        (json!({ "n_head": 7 }), "n_head 7"),
        (json!({ "n_layer": 0 }), "n_layer"),
        (json!({ "n_embd": "768" }), "n_embd"),
        (json!({ "n_embd": u64::MAX }), "n_embd"),
        (json!({ "attn_pdrop": 1.0 }), "attn_pdrop"),
        (
            json!({ "activation_function": "mish" }),
            "activation_function",
        ),
        (json!([]), "object"),
    ];
    for (settings, words) in cases {
        let fault = Config::from_json(&settings).err().unwrap();
        assert!(fault.contains(words), "{fault}");
    }
}
