//! Bearer tokens. Each is an owner, and only its hash is kept.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use ring::hmac;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio::sync::RwLock;

use super::{Code, Engine, Filter, Owner, Result, blocking};
use crate::store::Token;

const MAX_NAME: usize = 64;

/// By name.
pub struct Tokens(RwLock<BTreeMap<String, Token>>);

#[derive(Serialize, Deserialize)]
pub struct TokenInfo {
    pub name: String,
    pub created_at: Timestamp,
    pub sandboxes: usize,
    pub snapshots: usize,
    /// Only as it is made.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
}

/// The holder of a token.
#[derive(Clone)]
pub struct Bearer {
    pub name: String,
    key: hmac::Key,
}

impl Bearer {
    fn of(token: &Token) -> Self {
        Self {
            name: token.name.clone(),
            key: hmac::Key::new(hmac::HMAC_SHA256, token.key.as_bytes()),
        }
    }

    pub fn owner(&self) -> Owner {
        Owner::Token(self.name.clone())
    }

    pub fn sign(&self, text: &str) -> String {
        hex::encode(hmac::sign(&self.key, text.as_bytes()))
    }

    pub fn has_signed(&self, text: &str, signature: &str) -> bool {
        hex::decode(signature)
            .is_ok_and(|tag| hmac::verify(&self.key, text.as_bytes(), &tag).is_ok())
    }
}

impl Tokens {
    pub fn new(tokens: Vec<Token>) -> Self {
        Self(RwLock::new(tokens.into_iter().map(|token| (token.name.clone(), token)).collect()))
    }

    /// Hashes are compared, so the time that this takes tells nothing of a secret.
    pub async fn with_secret(&self, secret: &str) -> Option<Bearer> {
        let hash = hash(secret);
        self.0.read().await.values().find(|token| token.hash == hash).map(Bearer::of)
    }

    pub async fn named(&self, name: &str) -> Option<Bearer> {
        self.0.read().await.get(name).map(Bearer::of)
    }
}

impl Engine {
    pub async fn create_token(self: &Arc<Self>, name: String, replace: bool) -> Result<TokenInfo> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        let starts_well = name.starts_with(|c: char| c.is_ascii_alphanumeric());
        if !starts_well || name.len() > MAX_NAME || !name.chars().all(is_plain) {
            return Err(Code::InvalidArgument.because(format!(
                "a token's name has up to {MAX_NAME} letters, digits and ._-, and starts with a \
                 letter or digit; choose another"
            )));
        }
        let mut tokens = self.tokens.0.write().await;
        if tokens.contains_key(&name) && !replace {
            let taken =
                format!("there is a token {name} already; choose another name, or pass --replace");
            return Err(Code::Conflict.because(taken));
        }
        let random = || hex::encode(rand::random::<[u8; 32]>());
        let secret = format!("cryo_{}", random());
        let token =
            Token { name, hash: hash(&secret), key: random(), created_at: Timestamp::now() };
        let engine = self.clone();
        let token = blocking(move || Ok(engine.store.save_token(&token).map(|()| token)?)).await?;
        let info = TokenInfo { secret: Some(secret), ..self.token_info(&token) };
        tokens.insert(token.name.clone(), token);
        Ok(info)
    }

    pub async fn list_tokens(&self) -> Vec<TokenInfo> {
        self.tokens.0.read().await.values().map(|token| self.token_info(token)).collect()
    }

    /// Unless `kill` is set, what it owns stays.
    pub async fn remove_token(self: &Arc<Self>, name: String, kill: bool) -> Result<TokenInfo> {
        let (mut tokens, engine) = (self.tokens.0.write().await, self.clone());
        let token = tokens.get(&name).cloned().ok_or_else(|| {
            Code::NotFound.because(format!("there is no token {name:?}; see `cryobox token ls`"))
        })?;
        blocking(move || Ok(engine.store.remove_token(&name)?)).await?;
        tokens.remove(&token.name);
        drop(tokens);
        if kill {
            let owner = Owner::Token(token.name.clone());
            let deed = self.begin(&owner, "token rm", None);
            for id in self.kill_matching(&owner, &Filter::default()).await? {
                self.record(&deed, "ok", Some(&id));
            }
            let whose = owner.to_string();
            self.remove_snapshots(|snapshot| snapshot.record.owner == whose).await?;
            let engine = self.clone();
            blocking(move || {
                engine.downloads.remove_all_of(&owner);
                Ok(())
            })
            .await?;
            self.tidy().await;
        }
        Ok(self.token_info(&token))
    }

    fn token_info(&self, Token { name, created_at, .. }: &Token) -> TokenInfo {
        let owner = Owner::Token(name.clone());
        let sandboxes = self.registry.lock().owned_by(&owner).len();
        let snapshots = self.snapshots.owned_by(&owner).len();
        TokenInfo {
            name: name.clone(),
            created_at: *created_at,
            sandboxes,
            snapshots,
            secret: None,
        }
    }
}

fn hash(secret: &str) -> String {
    hex::encode(Sha256::digest(secret))
}
