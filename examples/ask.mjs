// npm install && node ask.mjs FRAME...
import { readFileSync } from "node:fs";
import OpenAI from "openai";

const client = new OpenAI({
  baseURL: `${process.env.MERGE3D_URL ?? "http://127.0.0.1:8000"}/v1`,
  apiKey: process.env.MERGE3D_API_KEY ?? "none",
});
const frames = process.argv.slice(2).map((path) => ({
  type: "image_url",
  image_url: { url: `data:image/*;base64,${readFileSync(path, "base64")}` },
}));

const stream = await client.chat.completions.create({
  model: (await client.models.list()).data[0].id,
  messages: [{ role: "user", content: [...frames, { type: "text", text: "What is in this room?" }] }],
  temperature: 0,
  max_tokens: 32,
  stream: true,
  merge3d: { retention: 0.3 },
});
for await (const chunk of stream) process.stdout.write(chunk.choices[0].delta.content ?? "");
console.log();
