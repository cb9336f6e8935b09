// The chats that this browser keeps, each under a key of its own so that tabs do not undo each other.
// A chat is { id, turns }, and a turn is { text, images, replies }, with a reply for each column.
const PREFIX = "chat ";

export const newChat = (turns = []) => ({ id: `${PREFIX}${Date.now()} ${Math.random()}`, turns });

export const loadChat = (id) => JSON.parse(localStorage.getItem(id)) ?? newChat();

// Throws if the browser has no room.
export function saveChat(chat) {
  localStorage.setItem(chat.id, JSON.stringify(chat));
}

export function deleteChat({ id }) {
  localStorage.removeItem(id);
}

// The newest first.
export function listChats() {
  const ids = Object.keys(localStorage).filter((id) => id.startsWith(PREFIX));
  return ids.sort().reverse().map(loadChat);
}
