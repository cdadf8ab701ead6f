"""Whole models, saved with `paddle.jit.save`, and static training programs. Runs in Paddle's environment."""

import paddle
import paddle.nn.functional as F
from paddle import nn, optimizer
from paddle.vision import models


class Bert(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(50, 16, padding_idx=0), nn.Embedding(20, 16)
        self.norm, self.pooler = nn.LayerNorm(16), nn.Linear(16, 16)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 32, activation="gelu"), 2)

    def forward(self, ids):
        ones = paddle.ones_like(ids)
        mask = paddle.unsqueeze((ids == 0).astype("float32") * -1e4, [1, 2])
        hidden = self.encoder(self.norm(self.words(ids) + self.positions(paddle.cumsum(ones, -1) - ones)), mask)
        return hidden, paddle.tanh(self.pooler(hidden[:, 0]))


class Llama(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.qkv = nn.Embedding(50, 16), nn.Linear(16, 32, bias_attr=False)
        self.up, self.down = nn.Linear(16, 48), nn.Linear(24, 16)
        angles = paddle.outer(paddle.arange(20.0), 1 / 100 ** paddle.arange(0.0, 1.0, 0.5)).tile([1, 2])
        self.register_buffer("angles", angles, persistable=False)

    def rotated(self, x):
        angles = self.angles[: x.shape[2]]
        return x * angles.cos() + paddle.concat([-x[..., 2:], x[..., :2]], -1) * angles.sin()

    def forward(self, ids):
        batch, length = ids.shape
        hidden = self.words(ids)
        normed = hidden * paddle.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + 1e-6)
        q, k, v = self.qkv(normed).reshape([batch, length, 8, 4]).transpose([0, 2, 1, 3]).split([4, 2, 2], 1)
        k, v = k.repeat_interleave(2, 1), v.unsqueeze(2).tile([1, 1, 2, 1, 1]).flatten(1, 2)
        scores = paddle.matmul(self.rotated(q), self.rotated(k), transpose_y=True) / 2
        allowed = paddle.tril(paddle.ones([length, length], "bool"))
        weights = F.softmax(scores + paddle.where(allowed, 0.0, -1e9).astype("float32"))
        hidden = hidden + (weights @ v).transpose([0, 2, 1, 3]).reshape([batch, length, 16])
        gate, value = self.up(hidden).chunk(2, -1)
        return paddle.matmul(hidden + self.down(F.silu(gate) * value), self.words.weight, transpose_y=True)


class Translator(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.model = nn.Embedding(50, 16), nn.Transformer(16, 2, 1, 1, 24, normalize_before=True)

    def forward(self, source, target):
        mask = self.model.generate_square_subsequent_mask(paddle.shape(target)[1])
        return self.model(self.words(source), self.words(target), tgt_mask=mask)


class Generator(nn.Layer):
    """Python control flow on tensors, which Paddle turns into loops and branches."""

    def __init__(self):
        super().__init__()
        self.words, self.cell, self.head = nn.Embedding(50, 8), nn.GRUCell(8, 8), nn.Linear(8, 50)

    def forward(self, ids):
        state, states = self.words(ids).mean(1), []
        for step in range(paddle.shape(ids)[1]):
            state, _ = self.cell(self.words(ids[:, step]), state)
            if state.mean() > 0:
                state = state - 0.3
            states.append(state)
        return paddle.stack(states, 1), self.head(state).topk(2)


class Vit(nn.Layer):
    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Conv2D(3, 16, 8, 8), nn.Linear(16, 5)
        self.token, self.positions = self.create_parameter([1, 1, 16]), self.create_parameter([1, 17, 16])
        self.block = nn.TransformerEncoderLayer(16, 2, 32, normalize_before=True)

    def forward(self, images):
        tokens = self.patches(images).flatten(2).transpose([0, 2, 1])
        tokens = paddle.concat([self.token.expand([paddle.shape(images)[0], -1, -1]), tokens], 1) + self.positions
        return self.head(self.block(tokens)[:, 0])


class Recommender(nn.Layer):
    """The parts of DLRM (pairs of fields), DCN (crosses), DIN (attention over a history) and MMoE (gates)."""

    def __init__(self):
        super().__init__()
        self.items, self.cross = nn.Embedding(50, 4, sparse=True), nn.Linear(24, 1)
        self.norm, self.experts, self.gate = nn.BatchNorm1D(24), nn.Linear(43, 6), nn.Linear(43, 3)

    def forward(self, fields, history):
        vectors, past = self.items(fields), self.items(history)
        pairs = paddle.bmm(vectors, vectors.transpose([0, 2, 1]))
        upper = paddle.triu(paddle.ones_like(pairs), 1).astype("bool")
        flat = self.norm(vectors.flatten(1))
        interest = (F.softmax((past * vectors[:, :1]).sum(-1, keepdim=True), 1) * past).sum(1)
        joined = paddle.concat([pairs.masked_select(upper).reshape([-1, 15]), flat * self.cross(flat), interest], 1)
        return F.sigmoid((self.experts(joined).reshape([-1, 3, 2]) * F.softmax(self.gate(joined)).unsqueeze(-1)).sum(1))


class Tagger(nn.Layer):
    """A text CNN beside a bidirectional LSTM that knows each sentence's length, decoded by a CRF."""

    def __init__(self):
        super().__init__()
        self.words, self.filters = nn.Embedding(50, 8), nn.Conv2D(1, 4, (3, 8))
        self.lstm, self.tags = nn.LSTM(8, 6, direction="bidirect"), nn.Linear(12, 5)
        self.crf = paddle.text.ViterbiDecoder(self.create_parameter([5, 5]), include_bos_eos_tag=False)
        self.bounded_crf = paddle.text.ViterbiDecoder(self.create_parameter([5, 5]))

    def forward(self, ids):
        vectors, lengths = self.words(ids), (ids > 20).astype("int64").sum(1).clip(1)
        emissions = self.tags(self.lstm(vectors, sequence_length=lengths)[0]) * 20
        pooled = F.adaptive_max_pool1d(self.filters(vectors.unsqueeze(1)).squeeze(3), 1)
        return pooled, self.crf(emissions, lengths), self.bounded_crf(emissions, lengths)


class Unet(nn.Layer):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2D(3, 8, 3, padding="SAME"), nn.BatchNorm(8, "relu"), nn.MaxPool2D(2))
        self.up = nn.Sequential(nn.Conv2DTranspose(8, 4, 2, 2), nn.InstanceNorm2D(4), nn.LeakyReLU())
        self.head = nn.Sequential(nn.Conv2D(7, 3, 3, padding=1, padding_mode="reflect"), nn.Dropout2D(), nn.GELU())

    def forward(self, images):
        hidden = F.interpolate(self.up(self.down(images)), paddle.shape(images)[2:], mode="bilinear")
        hidden[:, 0] = 1.0
        return self.head(paddle.concat([hidden, images], 1))


def image(size, channels=3):
    return [((-1, channels, size, size), "float32", -1, 1)]


TOKENS = ((-1, -1), "int64", 0, 50)
MODELS = {
    "bert": (Bert, [TOKENS]),
    "llama": (Llama, [TOKENS]),
    "translator": (Translator, [TOKENS, TOKENS]),
    "generator": (Generator, [TOKENS]),
    "tagger": (Tagger, [TOKENS]),
    "unet": (Unet, [((-1, 3, -1, -1), "float32", -1, 1)]),
    "vit": (Vit, image(32)),
    "recommender": (Recommender, [((-1, 6), "int64", 0, 50), TOKENS]),
    "lenet": (models.LeNet, image(28, 1)),
    "resnet18": (models.resnet18, image(64)),
    "resnext50": (models.resnext50_32x4d, image(64)),
    "vgg11": (lambda: models.vgg11(batch_norm=True, num_classes=0), image(32)),
    "alexnet": (lambda: models.alexnet(num_classes=0), image(96)),
    "mobilenet_v1": (lambda: models.mobilenet_v1(scale=0.25), image(64)),
    "mobilenet_v2": (lambda: models.mobilenet_v2(scale=0.25), image(64)),
    "mobilenet_v3": (models.mobilenet_v3_small, image(64)),
    "shufflenet": (models.shufflenet_v2_swish, image(64)),
    "squeezenet": (models.squeezenet1_1, image(64)),
    "densenet": (models.densenet121, image(64)),
    # It has no normalisation: on larger inputs Paddle's own rounding error passes the tolerance.
    "googlenet": (models.googlenet, [((-1, 3, 224, 224), "float32", -0.1, 0.1)]),
    "inception": (models.inception_v3, image(96)),
}

OPTIMIZERS = {
    "momentum": lambda: optimizer.Momentum(0.1, 0.8, weight_decay=0.01),
    "nesterov": lambda: optimizer.Momentum(0.1, use_nesterov=True, grad_clip=nn.ClipGradByNorm(0.2)),
    "adamw": lambda: optimizer.AdamW(0.05, weight_decay=0.1, grad_clip=nn.ClipGradByGlobalNorm(0.2)),
    "adagrad": lambda: optimizer.Adagrad(0.1, initial_accumulator_value=0.1),
    "sgd_l1": lambda: optimizer.SGD(0.1, weight_decay=paddle.regularizer.L1Decay(0.01)),
    "rmsprop": lambda: optimizer.RMSProp(0.01, momentum=0.5, centered=True),
}


def loss_and_metrics(mat, ids, label):
    """As PaddleRec's static models report them. A label of -1 is left out of the AUC."""
    click = F.sigmoid(nn.Linear(6, 1)(mat + nn.Embedding(40, 6)(ids).mean(1)))
    both, clicked = paddle.concat([1 - click, click], 1), (label % 2).astype("float32")
    total, recent, _ = paddle.static.auc(both, label % 2, num_thresholds=2**12, slide_steps=2)
    coarse = paddle.static.auc(click, label - 1, num_thresholds=3, slide_steps=0)[:2]
    sums = paddle.static.ctr_metric_bundle(click, clicked)
    return [F.log_loss(click, clicked).mean(), total, recent, *coarse, *sums]


def training_loss(mat, ids, label, sparse=False):
    hidden = nn.BatchNorm1D(6)(nn.Linear(6, 6, bias_attr=False)(mat))
    vectors = nn.Embedding(40, 6, padding_idx=1, sparse=sparse)(ids).sum(1)
    stopped = F.tanh(hidden)
    stopped.stop_gradient = True
    return [F.cross_entropy(nn.Linear(12, 6)(paddle.concat([hidden * stopped, vectors], 1)), label)]
