// Rerankers that were published as plain language models, with only a model card to say how to use them.
#pragma once

#include <filesystem>
#include <string>

#include "checkpoint/settings.h"

namespace tercel {

/// How such a model scores a pair: the pair goes into a fixed prompt, and the score is the difference between
/// the logits of two answers. The model's config is the same as that of a chat model of its family.
struct RerankerRecipe {
  /// Whether the checkpoint claims to be this model. The config's `flag` decides if it is present. Otherwise
  /// `name` must be in the name of the folder or of its Hub repository, or start the model card's title.
  bool is_claimed_by(const std::filesystem::path& folder, const Settings& config) const;

  std::string name;           ///< as published
  std::string flag;           ///< a boolean key of config.json
  std::string chat_template;  ///< Jinja that writes a `query` and a `document` message into the prompt
  std::string true_token;     ///< the answer for a relevant document, as the vocabulary spells it
  std::string false_token;
};

}  // namespace tercel
