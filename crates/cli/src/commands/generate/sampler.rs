//! Picks the next token from a model's logits.

use tenstow_core::{Result, ensure};

pub struct Sampler {
    temperature: f32,
    top_p: f32,
    random: fastrand::Rng,
    /// Kept between tokens, to save allocating it for each.
    candidates: Vec<Candidate>,
}

#[derive(Clone, Copy)]
struct Candidate {
    token: u32,
    /// The token's probability over that of the likeliest.
    weight: f32,
}

impl Sampler {
    /// A sampler that is greedy at `temperature` 0, and otherwise draws from the likeliest tokens that make up `top_p`.
    pub fn new(temperature: f32, top_p: f32, seed: Option<u64>) -> Self {
        let random = seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed);
        Self { temperature, top_p, random, candidates: Vec::new() }
    }

    pub fn pick(&mut self, logits: &[f32]) -> Result<u32> {
        let higher =
            |best: (u32, f32), (token, &logit): (u32, &f32)| if logit > best.1 { (token, logit) } else { best };
        let (likeliest, highest) = (0..).zip(logits).fold((0, f32::NEG_INFINITY), higher);
        ensure!(highest.is_finite(), InvalidModel, "the model's logits are not finite numbers");
        if self.temperature == 0.0 {
            return Ok(likeliest);
        }
        let weigh = |(token, logit)| Candidate { token, weight: f32::exp((logit - highest) / self.temperature) };
        self.candidates.clear();
        self.candidates.extend((0..).zip(logits.iter().copied()).map(weigh).filter(|candidate| candidate.weight > 0.0));
        let pool = if self.top_p < 1.0 { nucleus(&mut self.candidates, self.top_p) } else { &self.candidates };

        let mut rest = self.random.f64() * mass(pool);
        let drawn = pool.iter().find(|candidate| {
            rest -= f64::from(candidate.weight);
            rest < 0.0
        });
        Ok(drawn.map_or(likeliest, |candidate| candidate.token))
    }
}

fn mass(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|candidate| f64::from(candidate.weight)).sum()
}

/// The fewest of the likeliest candidates that have `share` of the mass. It bisects by selection, which takes linear time.
fn nucleus(candidates: &mut [Candidate], share: f32) -> &[Candidate] {
    let likeliest_first = |a: &Candidate, b: &Candidate| b.weight.total_cmp(&a.weight).then(a.token.cmp(&b.token));
    let mut missing = f64::from(share) * mass(candidates);
    // All before `start` are in the nucleus, and none from `end` on.
    let (mut start, mut end) = (0, candidates.len());
    while end - start > 1 {
        let half = (end - start) / 2;
        let likelier = mass(candidates[start..end].select_nth_unstable_by(half, likeliest_first).0);
        match likelier >= missing {
            true => end = start + half,
            false => (start, missing) = (start + half, missing - likelier),
        }
    }
    &candidates[..end]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(temperature: f32, top_p: f32, logits: [f32; 4]) -> [f32; 4] {
        let (mut sampler, mut shares) = (Sampler::new(temperature, top_p, Some(1)), [0.0; 4]);
        (0..10_000).for_each(|_| shares[sampler.pick(&logits).unwrap() as usize] += 1e-4);
        shares
    }

    #[test]
    fn tokens_come_as_often_as_temperature_and_top_p_say() {
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        for (temperature, top_p, wanted) in [
            (1.0, 1.0, [0.1, 0.4, 0.2, 0.3]),
            (0.5, 1.0, [1.0, 16.0, 4.0, 9.0].map(|square| square / 30.0)),
            (1.0, 0.6, [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0]),
            (1.0, 0.0, [0.0, 1.0, 0.0, 0.0]),
            (0.0, 1.0, [0.0, 1.0, 0.0, 0.0]),
            (1e-40, 1.0, [0.0, 1.0, 0.0, 0.0]),
        ] {
            let got = shares(temperature, top_p, logits);
            let agrees = |(got, wanted): (&f32, f32)| (got - wanted).abs() < 0.02 && (*got == 0.0) == (wanted == 0.0);
            assert!(got.iter().zip(wanted).all(agrees), "{got:?} at {temperature} and {top_p}");
        }
    }

    #[test]
    fn the_nucleus_is_the_one_that_a_sort_finds() {
        let mut random = fastrand::Rng::with_seed(1);
        for len in 1..200 {
            let mut candidates: Vec<_> =
                (0..len).map(|token| Candidate { token, weight: random.u8(1..20).into() }).collect();
            let (share, mut sorted) = (random.f32(), candidates.clone());
            sorted.sort_by(|a, b| b.weight.total_cmp(&a.weight));
            let count = (1..).find(|&count| mass(&sorted[..count]) >= f64::from(share) * mass(&sorted)).unwrap();
            let tokens =
                |some: &[Candidate]| some.iter().map(|one| one.token).collect::<std::collections::BTreeSet<_>>();
            assert_eq!(tokens(nucleus(&mut candidates, share)), tokens(&sorted[..count]));
        }
    }

    #[test]
    fn a_logit_that_is_no_number_is_never_picked() {
        let got = shares(1.0, 0.9, [f32::NAN, 0.0, f32::NEG_INFINITY, 0.0]);
        assert!(got[0] == 0.0 && got[2] == 0.0);
        assert!(Sampler::new(0.0, 1.0, None).pick(&[f32::NAN; 4]).is_err());
    }
}
